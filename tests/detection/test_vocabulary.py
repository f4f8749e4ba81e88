import pytest
import torch

import steer_kernels as sk
from steer_kernels.detection.vocabulary import list_promoted_tokens
from steer_kernels.models.structure import get_final_norm, get_output_head
from steer_kernels.values.vector import FINAL
from tests.support.models import LAYERS, WIDTH, make_tiny_model, make_tiny_tokenizer

TOKENIZER = make_tiny_tokenizer()


def decode_tokens(ids):
    decoded = [TOKENIZER.decode([token]) for token in ids]
    return [
        TOKENIZER.convert_ids_to_tokens(i) if t == "\ufffd" else t for i, t in zip(ids, decoded, strict=True)
    ]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@torch.no_grad()
def test_tokens_match_the_logits_of_the_direction(family):
    model, generator = make_tiny_model(family, vocab_size=300), torch.Generator().manual_seed(0)
    get_final_norm(model).weight.normal_(generator=generator)
    get_output_head(model).weight[len(TOKENIZER) :] *= 100  # padding rows
    direction = torch.randn(WIDTH, generator=generator)
    order = (
        get_output_head(model)(get_final_norm(model)(direction))[: len(TOKENIZER)]
        .argsort(descending=True)
        .tolist()
    )
    (row,) = list_promoted_tokens(
        model, TOKENIZER, sk.SteeringVector.from_offsets({LAYERS - 1: direction}), 5
    )
    assert (row.layer, row.promoted, row.suppressed) == (
        LAYERS - 1,
        decode_tokens(order[:5]),
        decode_tokens(order[:-6:-1]),
    )


def test_vector_after_the_final_norm():
    model = make_tiny_model()
    head, ids = get_output_head(model).weight.data, TOKENIZER.encode("ab")[1:]
    head[ids] *= 3
    up, down = head[ids]
    vector = sk.SteeringVector.from_offsets({FINAL: up - down}, space="embedding")
    (row,) = list_promoted_tokens(model, TOKENIZER, vector, 1)
    assert (row.promoted, row.suppressed) == (["a"], ["b"])
    with pytest.raises(sk.InputError, match="to_steering"):
        list_promoted_tokens(
            model, TOKENIZER, sk.SteeringVector.from_offsets({FINAL: up}, space="unembedding")
        )
