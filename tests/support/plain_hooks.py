"""Steering a Llama with plain torch hooks and no cache: a reference that shares no code with the package."""

from contextlib import ExitStack, contextmanager

import torch

from tests.support.steering import compute_logits


@contextmanager
def hook_site(model, site, layers, function):
    """Replace the hidden states at `site` of each of `layers` with `function(hidden, layer)`."""

    def register_hook(layer):
        block = model.model.layers[layer]
        if site == "heads":
            return block.self_attn.o_proj.register_forward_pre_hook(lambda _, args: function(args[0], layer))
        module = {"residual": block, "attention": block.self_attn.o_proj, "mlp": block.mlp}[site]
        return module.register_forward_hook(lambda _, args, output: function(output, layer))

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(register_hook(layer))
        yield


def restrict_to_tokens(function, mask):
    """Return `function` applied only at the indices where the list `mask` is true."""

    def apply_at_tokens(hidden, layer):
        selected = torch.tensor((mask + [False] * hidden.shape[1])[: hidden.shape[1]], device=hidden.device)
        return torch.where(selected[:, None], function(hidden, layer), hidden)

    return apply_at_tokens


def decode_greedily(model, ids, token_count):
    """Return `token_count` new tokens, each from a pass over the whole text."""
    text = list(ids)
    for _ in range(token_count):
        text.append(compute_logits(model, torch.tensor([text], device=model.device))[0, -1].argmax().item())
    return text[len(ids) :]
