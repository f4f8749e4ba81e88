"""Vectors for tiny models, and a reference implementation of steering."""

from contextlib import ExitStack, contextmanager

import torch

from steer_kernels.models.structure import get_blocks, get_hidden_states, replace_hidden_states
from steer_kernels.values.vector import SteeringVector
from tests.support.models import WIDTH, make_tiny_model


def make_random_vector(layers=(1, 2), seed=0, width=WIDTH, scale=0.5, **fields):
    generator = torch.Generator().manual_seed(seed)
    offsets = {layer: scale * torch.randn(width, generator=generator) for layer in layers}
    return SteeringVector.from_offsets(offsets, **fields)


def make_random_ids(rows=2, length=7, seed=0):
    return torch.randint(256, (rows, length), generator=torch.Generator().manual_seed(seed))


@contextmanager
def add_offsets(model, offsets, start=0):
    """Add `offsets[layer]` from position `start` on. Valid only without a cache."""

    def build_hook(offset):
        def add_offset(module, args, output):
            hidden = get_hidden_states(output).clone()
            hidden[:, start:] += offset.to(hidden)
            return replace_hidden_states(output, hidden)

        return add_offset

    with ExitStack() as stack:
        for layer, offset in offsets.items():
            stack.enter_context(get_blocks(model)[layer].register_forward_hook(build_hook(offset)))
        yield


@torch.no_grad()
def compute_logits(model, ids, **inputs):
    return model(input_ids=ids, use_cache=False, **inputs).logits


def snapshot_hooks(model):
    """Everything that steering attaches to a model, to compare before and after."""
    return [
        (
            len(m._forward_hooks),
            len(m._forward_pre_hooks),
            m.training,
            *map(vars(m).get, ("forward", "generate")),
        )
        for m in model.modules()
    ]


def make_identity_model(depth, dtype, width=256):
    """A Llama whose blocks add nothing, so that the last block's output shows the applied shift."""
    model = make_tiny_model(num_hidden_layers=depth, hidden_size=width, intermediate_size=8, dtype=dtype)
    with torch.no_grad():
        for block in get_blocks(model):
            block.self_attn.o_proj.weight.zero_()
            block.mlp.down_proj.weight.zero_()
    return model


def offload_model(model, directory):
    from accelerate import dispatch_model

    return dispatch_model(model, {"model": "disk", "lm_head": "cpu"}, offload_dir=directory)


def add_lora_adapter(model, directory):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))


def compile_model(model, directory):
    return torch.compile(model, backend="eager")


WRAPPERS = [offload_model, add_lora_adapter, compile_model]
