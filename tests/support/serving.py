"""Served vectors, steering documents, and the same steering in the Python API."""

from dataclasses import replace

import torch

import steer_kernels as sk
from tests.support.steering import make_random_vector

# Each is valid for the vectors of `save_vectors`, with removal_layers="all".
DOCUMENTS = [
    {"edits": [{"add": "calm", "strength": 1.5}]},
    None,
    {"edits": [{"add": "calm", "strength": -0.5}, {"add": "tuned", "strength": -2}], "positions": "answer"},
    {
        "edits": [{"add": "tuned", "layers": [2]}, {"ablate": "calm", "layers": "all"}],
        "positions": "prompt",
    },
    {"edits": [{"cap": "calm", "level": -1, "strength": 0.7}, {"add": "tuned", "preserve_norm": True}]},
    {"edits": [{"ablate": "tuned"}, {"add": "calm", "strength": 3, "absolute": True}], "positions": "answer"},
]


def save_vectors(directory, width, **fields):
    """Write two vectors for four layers: one with class means, and one with negative offsets."""
    calm, tuned, negative = (
        make_random_vector(layers, seed, width, **fields)
        for seed, layers in enumerate([(1, 3), (1, 2), (1, 2)])
    )
    vectors = {
        "calm": replace(calm, levels={1: (-0.5, 1.0), 3: (2.0, -1.0)}),
        "tuned": tuned.with_negative_offsets(negative.offsets),
    }
    directory.mkdir(exist_ok=True)
    for name, vector in vectors.items():
        vector.save(directory / f"{name}.safetensors")
    return vectors


def build_edit(vectors, add=None, ablate=None, cap=None, layers=None, **keywords):
    if add:
        return sk.Add(vectors[add] if layers is None else vectors[add].select(layers), **keywords)
    return (sk.Cap if cap else sk.Ablate)(vectors[cap or ablate], layers=layers, **keywords)


@torch.no_grad()
def compute_steered_logits(model, vectors, document, token_ids, prompt_length):
    """Return the logits [T, V] of one uncached pass under `steer`."""
    ids = torch.tensor([token_ids])
    if not document:
        return model(ids, use_cache=False).logits[0]
    edits, positions = [build_edit(vectors, **edit) for edit in document["edits"]], document.get("positions")
    with sk.steer(model, edits, positions=positions or "all", prompt_length=positions and prompt_length):
        return model(ids, use_cache=False).logits[0]
