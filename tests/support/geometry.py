"""Seeded inputs for the geometry tests."""

import torch

import steer_kernels as sk

WORDS = ["<unk>", "the", *(f"w{number}" for number in range(2, 250))]  # ten fewer than a tiny model's rows


def make_word_tokenizer():
    """Return a tokenizer whose token n is the word "wn"."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


def make_word_pairs(start, count=4):
    return [(WORDS[index], WORDS[index + 1]) for index in range(start, start + 2 * count, 2)]


def sample_normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def make_skewed_matrix(width, seed=0):
    """Return an invertible matrix with condition number 100."""
    left, right = torch.linalg.qr(sample_normal(2, width, width, seed=seed)).Q
    return left * torch.logspace(-1, 1, width, dtype=torch.float64) @ right


def make_random_vector(width, layers, seed=0, **fields):
    return sk.SteeringVector.from_offsets(
        dict(zip(layers, sample_normal(len(layers), width, seed=seed).float(), strict=True)), **fields
    )
