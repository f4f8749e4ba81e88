"""The public exception and warning types. The command prints each as one line."""

import os
import warnings
from pathlib import Path


class InputError(ValueError):
    """An argument or an input file is invalid. The message names the cause."""


class DegenerateError(InputError):
    """The activations hold no direction for the chosen method."""


class BackendError(InputError):
    """The requested backend cannot run on this machine or on this input."""


class FileWarning(UserWarning):
    """A file was read or written, but a part of it was skipped."""


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first caller outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(f"{Path(__file__).parent}{os.sep}",))
