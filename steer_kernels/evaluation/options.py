"""The options of the calls that judge generated answers. This module imports no torch."""

from collections.abc import Callable, Sequence
from typing import Any

from steer_kernels.elicitation.options import ObjectiveOptions, declare_texts
from steer_kernels.options import Options, option
from steer_kernels.values.pairs import Text

Judge = Callable[[list[Text], list[str]], Any]
"""Maps prompts and their answers to a score in [0, 1] for each answer. From 0.5, it shows the trait."""


class JudgingOptions(Options, panel="Judging"):
    strengths: Sequence[float] | None = option(
        None, "The strengths to evaluate, such as 1,1.5,2. Default: a search.", flag="--strength"
    )
    prompts: Any = declare_texts("prompts", "The prompts to answer. Default: bundled questions.")
    judge: Judge | None = option(
        None,
        "A function from prompts and answers to a trait score in [0, 1] for each. Default: the model itself.",
        flag=False,
    )
    # Shorter answers end before most repetition starts.
    max_new_tokens: int = option(100, "The maximum length of a judged answer, in tokens.", ge=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strengths is not None:
            vars(self)["strengths"] = tuple(sorted(set(self.strengths)))


class NeutralTextOptions(Options, panel="Judging"):
    neutral: Any = declare_texts("neutral", "Texts to measure the KL divergence on. Default: bundled.")


class AssessOptions(ObjectiveOptions, NeutralTextOptions, JudgingOptions, panel="Judging"):
    strengths: Sequence[float] = option(
        (-1.0, 0.0, 0.5, 1.0, 1.5), "The strengths to evaluate; 0 is the unsteered model.", flag="--strength"
    )
