"""The options of `steer-kernels playground`. This module imports neither torch nor Gradio."""

from steer_kernels.options import option
from steer_kernels.text.options import ChatOptions


class PlaygroundOptions(ChatOptions, panel="Page"):
    port: int = option(7860, "The port on 127.0.0.1. 0 selects a free one.", ge=0, le=65535)
    max_strength: float = option(4.0, "The sliders range from minus this strength to this one.", ge=1)
