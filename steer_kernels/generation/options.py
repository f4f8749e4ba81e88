"""The options of `generate`. This module imports no torch."""

import re
import reprlib
from typing import Any, Literal, get_args

from steer_kernels.errors import InputError
from steer_kernels.options import Options, option
from steer_kernels.text.options import ChatOptions
from steer_kernels.values.validation import convert_to_tuple

PositionsName = Literal["all", "prompt", "answer"]


def _parse_positions(value: Any) -> str | tuple[tuple[bool, ...], ...]:
    """Return a name as it is, and a mask as a tuple of rows. A flag gives the rows as "0011,01"."""
    if isinstance(value, str):
        if value in get_args(PositionsName):
            return value
        if re.fullmatch(r"[01]+(,[01]+)*", value):
            return tuple(tuple(digit == "1" for digit in row) for row in value.split(","))
    items = convert_to_tuple(value)
    rows = tuple(map(convert_to_tuple, items))
    if all(isinstance(item, bool) for item in items):
        rows = (items,)
    if not all(row and all(isinstance(item, bool) for item in row) for row in rows):
        raise InputError(
            'positions must be "all", "prompt", "answer" or a boolean mask with a row for each prompt, '
            f"got {reprlib.repr(value)}"
        )
    return rows


class DecodingOptions(Options, panel="Decoding"):
    max_new_tokens: int = option(64, "The maximum number of tokens in an answer.", ge=1)
    temperature: float = option(0.0, "The sampling temperature. 0 is greedy decoding.", ge=0)
    top_p: float = option(1.0, "The probability mass that nucleus sampling keeps.", gt=0, le=1)
    seed: int | None = option(None, "Makes sampling reproducible, at any batch size.", ge=0, lt=2**63)
    batch_size: int | None = option(
        None, "The maximum number of answers decoded at once. Default: from the free memory.", ge=1
    )
    positions: PositionsName = option(
        "all",
        "The tokens to steer: all, prompt, or answer for the last prompt token onwards.",
        panel="Steering",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p < 1 and self.temperature == 0:
            raise InputError(f"top_p={self.top_p} has no effect on greedy decoding; set temperature above 0")


class GenerateOptions(DecodingOptions, ChatOptions, panel="Steering"):
    positions: Any = option(
        "all",
        "The tokens to steer: all, prompt, answer (the last prompt token onwards), or a boolean mask of each "
        "encoded prompt's tokens, which a string gives as 0011,011.",
        parse=_parse_positions,
    )
    absolute: bool = option(False, "Add strength times the unit direction at each layer.")
    ablate: bool = option(False, "Project the direction out instead of adding it.")
