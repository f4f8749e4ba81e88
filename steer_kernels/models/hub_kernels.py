"""Kernels that transformers downloads from the Hub: excluded from our loads, and bypassed for gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, NoReturn
from unittest.mock import patch

from steer_kernels.errors import InputError
from steer_kernels.models.types import Model

# Quantisation methods that run only on Hub kernels, and whether transformers can dequantise each on load.
_CAN_DEQUANTIZE = {
    "mxfp4": True,
    "fp8": True,
    "mxfp8": True,
    "metal": True,
    "eetq": False,
    "fbgemm_fp8": False,
    "nvfp4": False,
}
_TORCH_EXPERTS = (None, "auto", "eager", "grouped_mm", "batched_mm")


@contextmanager
def exclude_hub_kernels(config: Any) -> Iterator[dict[str, Any]]:
    """Yield the keywords for a `from_pretrained` call that downloads no kernel, and reject any download.

    `use_kernels=False` alone is not enough: config.json can name an attention or experts kernel, a
    quantisation method can require one, and RWKV requests one in its constructor.
    """
    from transformers.integrations import hub_kernels
    from transformers.quantizers import AutoQuantizationConfig

    def reject_download(name: str, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"the model needs {name} from the Hub, which runs only with --trust-remote-code")

    keywords: dict[str, Any] = {
        "use_kernels": False,
        "attn_implementation": None,
        "experts_implementation": None,
    }
    if method := _get_kernel_quantization(config):
        if not _CAN_DEQUANTIZE[method]:
            reject_download(f"the {method} kernels")
        dequantized = config.to_dict()["quantization_config"] | {"dequantize": True}
        keywords["quantization_config"] = AutoQuantizationConfig.from_dict(dequantized)
    with patch.object(hub_kernels, "get_kernel_hub", reject_download, create=True):
        yield keywords


@contextmanager
def bypass_hub_kernels(model: Model) -> Iterator[None]:
    """Run the torch implementation of every Hub kernel in `model`, and restore the kernels on exit.

    A kernel that was selected for inference can lack a backward pass. Autograd then treats its output as a
    constant, and the residual connections still deliver a plausible but wrong gradient.

    Raises:
        InputError: If a kernel has no torch implementation to fall back on.
    """
    if method := _get_kernel_quantization(model.config):
        raise InputError(
            f"the model is quantised with {method}, whose Hub kernels compute no gradients; "
            "load it with dequantize=True in its quantization_config, or use calibrate, which needs none"
        )
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if getattr(module, "has_backward", True) is False:
                raise InputError(
                    f"{name} is a Hub kernel ({type(module).__name__}) that computes no gradients; "
                    "load the model with use_kernels=False, or use calibrate, which needs none"
                )
            # Kernels for functions, such as the rotary embedding, are modules outside the module tree.
            for layer in (module, *getattr(module, "_kernel_funcs", {}).values()):
                # accelerate's hook occupies `forward`, and calls `_old_forward`.
                attribute = "_old_forward" if "_old_forward" in vars(layer) else "forward"
                kernel = vars(layer).get(attribute)
                if hasattr(layer, "kernel_layer_name") and isinstance(kernel, MethodType):
                    stack.enter_context(
                        patch.object(layer, attribute, MethodType(type(layer).forward, layer))
                    )
        config = model.config.get_text_config()
        if "/" in (config._attn_implementation or ""):  # a repository name
            stack.enter_context(patch.object(config, "_attn_implementation_internal", "eager"))
        if getattr(config, "_experts_implementation", None) not in _TORCH_EXPERTS:
            stack.enter_context(patch.object(config, "_experts_implementation_internal", "eager"))
        yield


def _get_kernel_quantization(config: Any) -> str | None:
    """Return the quantisation method in `config` if it runs on Hub kernels."""
    settings = getattr(config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, dict) else vars(settings)
    method = settings.get("quant_method")
    method = getattr(method, "value", method)
    return method if method in _CAN_DEQUANTIZE and not settings.get("dequantize") else None
