"""A decoding step's linear layers, norms and attention on an x86 CPU, implemented in csrc/decoding.cpp."""

import torch
from torch import Tensor, nn

from steer_kernels.backends import library

LINEAR_ROW_COUNTS = range(1, 129)  # BLAS amortizes its repacking over more rows


def is_supported(tensor: Tensor) -> bool:
    """Return whether the loops can read `tensor`, and torch would compute on it in fp32 without autograd."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and not (torch.is_grad_enabled() and tensor.requires_grad)
        and not torch.is_autocast_enabled("cpu")
    )


def compute_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return torch's `linear`, for a contiguous `weight` of at least 12 rows."""
    inputs, (output_size, input_size) = inputs.contiguous(), weight.shape
    sizes = (inputs.numel() // input_size, input_size, output_size)
    outputs = inputs.new_empty(*inputs.shape[:-1], output_size)
    addresses = inputs.data_ptr(), weight.data_ptr()
    arguments = library.Linear(*addresses, *sizes, torch.get_num_threads(), library.LANES)
    library.call_function("linear", arguments, outputs)
    return outputs if bias is None else outputs.add_(bias)


def compute_rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Return torch's `rms_norm` over the last dimension."""
    inputs, weight, size = inputs.contiguous(), weight.contiguous(), inputs.shape[-1]
    outputs, addresses = torch.empty_like(inputs), (inputs.data_ptr(), weight.data_ptr())
    sizes = (inputs.numel() // size, size, torch.get_num_threads(), library.LANES)
    library.call_function("rms_norm", library.Norm(*addresses, *sizes, epsilon), outputs)
    return outputs


def attend_step(
    queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float, window: int | None
) -> Tensor:
    """Attend from `queries` [B, key heads, group, size] to each row's cache columns up to its position.

    `keys` and `values` are [at least B, key heads, capacity, size], and sizes are multiples of 16.
    """
    outputs = queries.new_empty(*queries.shape[:3], values.shape[3])
    sizes = (*queries.shape[:3], *keys.shape[2:], values.shape[3], window or 0)
    arguments = library.Attention(
        queries, keys, values, positions, *sizes, torch.get_num_threads(), library.LANES, scale
    )
    library.call_function("attend", arguments, outputs)
    return outputs
