"""vLLM's CPU platform, with torch in place of the compiled operators that the CUDA wheel lacks.

The scheduler, the prefix cache, the model runner and the models are those that run on a GPU.
"""

import gc
import os

import torch
from vllm.platforms.cpu import CpuPlatform


def store_keys_and_values(self, layer, key, value, kv_cache, slot_mapping):
    """`kv_cache` is [blocks, heads, block size, 2 * head size]. A padding token has slot -1."""
    by_slot, block_size = kv_cache.transpose(1, 2), kv_cache.shape[2]
    for slot, pair in zip(slot_mapping.tolist(), torch.cat([key, value], -1), strict=False):
        if slot >= 0:
            by_slot[divmod(slot, block_size)] = pair


def attend_to_cache(self, layer, query, key, value, kv_cache, metadata, output, **_):
    if metadata is None:  # a profiling pass
        return output.zero_()
    assert (self.logits_soft_cap, self.alibi_slopes, self.sinks) == (0, None, None)
    bounds, block_size = metadata.query_start_loc.tolist(), kv_cache.shape[2]
    for row, length in enumerate(metadata.seq_lens.tolist()):
        tokens, positions = slice(*bounds[row : row + 2]), torch.arange(length)
        cached = kv_cache[metadata.block_table[row, positions // block_size], :, positions % block_size]
        keys, values = cached.float().repeat_interleave(self.num_queries_per_kv, 1).chunk(2, -1)
        ages = positions[length - len(query[tokens]) :, None] - positions
        is_visible = (ages >= 0) & ((ages < self.sliding_window) | (self.sliding_window < 0))
        scores = self.scale * torch.einsum("qhd,khd->hqk", query[tokens].float(), keys)
        weights = scores.where(is_visible, -torch.inf).softmax(-1)
        output[tokens] = torch.einsum("hqk,khd->qhd", weights, values)
    return output


def apply_experts(output, hidden, gate_up, down, gate_up_bias, down_bias, weights, experts, activation, *_):
    assert (gate_up_bias, down_bias, activation) == (None, None, "silu")
    gates, ups = torch.einsum("td,tkid->tki", hidden, gate_up[experts]).chunk(2, -1)
    activations = torch.nn.functional.silu(gates) * ups * weights[..., None].to(ups)
    output.copy_(torch.einsum("tki,tkdi->td", activations, down[experts]))


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda _: None
        gc.collect = lambda *_: 0  # vLLM's explicit collections take most of a tiny engine's start-up

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda function: function()  # which would import vLLM for each model

    @classmethod
    def check_and_update_config(cls, vllm_config):
        compilation, mode = vllm_config.compilation_config, vllm_config.compilation_config.mode
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().check_and_update_config(vllm_config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method
        compilation.mode = mode  # keeps the piecewise compilation and its cache, as on a GPU
        compilation.custom_ops, compilation.compile_sizes = ["none"], []
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
        from vllm.model_executor.layers.fused_moe.experts import cpu_moe
        from vllm.v1.attention.backends import cpu_attn

        cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        cpu_attn.CPUAttentionBackendImpl.do_kv_cache_update = store_keys_and_values
        cpu_attn.CPUAttentionBackendImpl.forward = attend_to_cache
        cpu_moe.cpu_prepack_moe_weight = lambda weight, _: weight
        cpu_moe.cpu_fused_moe = apply_experts
        FixFunctionalizationPass.__call__ = lambda *_: None  # it rewrites only CUDA operators
        return super().get_attn_backend_cls(*args, **kwargs)
