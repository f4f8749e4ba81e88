"""The options of every call that captures activations."""

from steer_kernels.options import Options, option
from steer_kernels.text.options import ChatOptions
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.sites import Site


class SiteOptions(Options):
    site: Site | None = option(
        None,
        "Where in each block: residual (its output, the default), attention or mlp (that module's output), "
        "or heads (the input of attention's output projection).",
    )


class BatchingOptions(Options, panel="Text"):
    token_budget: int | None = option(None, "Tokens per batch. Default: by model width and device.", ge=1)
    share_prefixes: bool = option(True, "Compute a prefix that several texts share only once.")


class CaptureOptions(BatchingOptions, ChatOptions, panel="Text"):
    token: str | int | None = option(
        None,
        "The token to read: last (the default), mean over the answer, or a negative offset such as -2.",
        parse=lambda token: Encoding(token=token).token,
        metavar="WHICH",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.resolve_encoding()  # validates the names and values in `template_options`

    def resolve_encoding(self, recorded: Encoding | None = None) -> Encoding:
        """Return a vector's `recorded` encoding, or the default one, overridden by these options."""
        return Encoding.from_recorded(recorded, self.chat, self.token, self.template_options)


class SiteCaptureOptions(SiteOptions, CaptureOptions):
    pass


class TokenCaptureOptions(SiteOptions, BatchingOptions, ChatOptions):
    pass
