"""The options of every call that applies the chat template."""

from collections.abc import Mapping
from typing import Any

from steer_kernels.options import Options, option


class ChatOptions(Options, panel="Text"):
    chat: bool | None = option(None, "Apply the chat template to every text, or to none. Default: automatic.")
    template_options: Mapping[str, Any] | None = option(
        None, "Variables for the chat template, such as enable_thinking.", flag="--template-option"
    )
