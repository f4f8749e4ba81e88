"""The tokens that a vector promotes and suppresses when it is passed directly to the output head."""

from dataclasses import dataclass

import torch

from steer_kernels.backends.precision import full_precision
from steer_kernels.errors import InputError
from steer_kernels.models.head import get_unembedding, measure_path_to_head
from steer_kernels.models.identity import validate_vector
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.report.tables import Table
from steer_kernels.text.decoding import decode_verbatim
from steer_kernels.values.validation import validate_integer
from steer_kernels.values.vector import HookPoint, SteeringVector

_CHUNK_ROWS = 8192  # of the output head, converted to fp32 at a time


@dataclass(frozen=True)
class LayerTokens:
    """One layer's tokens. Each list starts with the token whose logit changes the most."""

    layer: HookPoint
    promoted: list[str]
    suppressed: list[str]


def list_promoted_tokens(
    model: Model, tokenizer: Tokenizer, vector: SteeringVector, count: int = 8
) -> Table[LayerTokens]:
    """Return a row per layer. Later blocks are skipped, so early layers' tokens mean little."""
    validate_integer("count", count)
    validate_vector(model, vector)
    if vector.space == "unembedding":
        raise InputError(
            "a direction in the unembedding space is never added, so it promotes no token; "
            "turn it into a steering direction with CausalGeometry.to_steering"
        )
    head = get_unembedding(model)[: len(tokenizer)]  # without its padding rows
    directions = torch.stack([direction.to(head.device) for direction in vector.directions.values()])
    with full_precision(head.device):
        if vector.space == "residual":
            if (path := measure_path_to_head(model)) is None:
                raise InputError("this model's blocks do not lead to its output head by a known path")
            directions = path.to(torch.device("cpu"))(directions.cpu().double()).float().to(head.device)
        logits = torch.cat([directions.float() @ rows.float().T for rows in head.split(_CHUNK_ROWS)], dim=1)
    top, bottom = (logits.topk(min(count, len(head)), largest=b).indices.tolist() for b in (True, False))
    promoted, suppressed = ([[_decode_token(tokenizer, i) for i in row] for row in t] for t in (top, bottom))
    return Table(map(LayerTokens, vector.layers, promoted, suppressed))


def _decode_token(tokenizer: Tokenizer, token: int) -> str:
    """Return the token with its leading space, or its vocabulary entry if it is part of a character."""
    once, twice = (decode_verbatim(tokenizer, [token] * times) for times in (1, 2))
    return str(tokenizer.convert_ids_to_tokens(token)) if "\ufffd" in twice else twice[len(once) :]
