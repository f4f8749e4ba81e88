"""The JSON document in which a request describes its steering."""

import json
import reprlib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from steer_kernels.errors import InputError

MAX_DOCUMENT_LENGTH = 2**14
MAX_MAGNITUDE = 1e9  # keeps a norm's sum of squares finite in fp32

type Number = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]


class _Document(BaseModel, strict=True, extra="forbid", allow_inf_nan=False, frozen=True): ...


class EditRequest(_Document, frozen=True):
    """One `Add`, `Ablate` or `Cap`. The key of that name holds the name of a served vector."""

    add: str | None = None
    ablate: str | None = None
    cap: str | None = None
    strength: Number = 1.0
    layers: str | int | tuple[int, ...] | None = None
    absolute: bool = False
    preserve_norm: bool = False
    level: Number | None = None

    @model_validator(mode="after")
    def validate_fields(self) -> Self:
        if (self.add, self.ablate, self.cap).count(None) != 2:
            raise ValueError('expected exactly one of "add", "ablate" and "cap"')
        if (self.absolute or self.preserve_norm) and self.add is None:
            raise ValueError('"absolute" and "preserve_norm" apply only with "add"')
        if self.level is not None and self.cap is None:
            raise ValueError('"level" applies only with "cap"')
        # Any other fraction multiplies the projection at each layer, until it overflows.
        if self.add is None and not 0 <= self.strength <= 2:
            raise ValueError(f'"strength" of "ablate" and "cap" must be from 0 to 2, got {self.strength:g}')
        return self

    @property
    def vector_name(self) -> str:
        return self.add or self.ablate or self.cap or ""


class SteeringRequest(_Document, frozen=True):
    edits: tuple[EditRequest, ...]
    positions: Literal["all", "answer", "prompt"] = "all"


def parse_steering(document: Any) -> SteeringRequest:
    """Parse a JSON object, or its text. Raise InputError, with a message of bounded length."""
    try:
        text = document if isinstance(document, str) else json.dumps(document)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"steering must consist of JSON values: {error}") from None
    if len(text) > MAX_DOCUMENT_LENGTH:
        raise InputError(f"steering has {len(text):,} characters; the limit is {MAX_DOCUMENT_LENGTH:,}")
    try:
        return SteeringRequest.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        path = ".".join(map(str, ("steering", *first["loc"])))[:80]
        message = first["msg"].removeprefix("Value error, ")
        value = "" if first["type"] == "value_error" else f", got {reprlib.repr(first['input'])}"
        raise InputError(f"{path}: {message}{value}") from None
