"""Activation steering for language models.

Names load on first use, so importing the package imports neither torch, Triton nor transformers.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
