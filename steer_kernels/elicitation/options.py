"""The options of `elicit`, and of the calls that may elicit answers. This module imports no torch."""

import reprlib
from functools import partial
from typing import Any, Literal

from steer_kernels.datasets.prompts import resolve_prompts
from steer_kernels.errors import InputError
from steer_kernels.options import Options, option
from steer_kernels.text.options import ChatOptions


def declare_texts(name: str, help: str) -> Any:
    """Declare the option `name`, which takes texts, conversations or a prompt file."""
    parse = partial(resolve_prompts, parameter=name, read_file_names=True)
    return option(None, help, parse=parse, metavar="FILE")


class ObjectiveOptions(Options):
    objective: Literal["auto", "answer", "instruction"] = option(
        "auto",
        "What the sides of a pair are: answer (texts, used as written), instruction (the model generates "
        "the answers) or auto.",
    )


class InstructionOptions(Options, panel="Pairs from an instruction"):
    positive: str | None = option(
        None, 'An instruction such as "Be gloomy."', flag="--instruction", metavar="TEXT"
    )
    negative: str | None = option(
        None, "The opposite instruction. Default: none.", flag="--opposite", metavar="TEXT"
    )
    guidance: float = option(1.0, "Amplifies the effect of the instruction; 0 turns that off.", ge=0)

    def validate_instructions(self) -> None:
        for name, instruction in (("positive", self.positive or ""), ("negative", self.negative)):
            if instruction is not None and not instruction.strip():
                raise InputError(
                    f'{name} must be an instruction such as "Be gloomy.", got '
                    f"{reprlib.repr(getattr(self, name))}; give an {self.specs[name].flag}"
                )
        if self.positive == self.negative:
            raise InputError(f"positive and negative are the same instruction, {reprlib.repr(self.positive)}")


class ElicitOptions(ChatOptions, InstructionOptions, panel="Pairs from an instruction"):
    prompts: Any = declare_texts("prompts", "The prompts to answer. Default: 24 bundled questions.")
    max_new_tokens: int = option(40, "The maximum length of an answer, in tokens.", ge=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_instructions()
