"""The options of `fit` and `sweep`. This module imports no torch."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from steer_kernels.backends import BACKEND_NAMES, validate_backend_name
from steer_kernels.errors import InputError
from steer_kernels.fitting.recipes import METHODS, Recipe, build_recipes
from steer_kernels.fitting.splits import HOLDOUT, MAX_PERMUTATIONS, SplitPlan
from steer_kernels.options import Options, option


class RecipeOptions(Options, panel="Fitting"):
    backend: str = option("auto", f"auto, {', '.join(BACKEND_NAMES)}.", check=validate_backend_name)
    steps: int | None = option(None, "The number of iterations. Default: 64 for pca, 300 for logistic.", ge=1)
    center: bool = option(Recipe.center, "pca: center the differences on their mean.")
    standardize: bool | None = option(
        None, "logistic: center and scale the rows first. Default: only for labelled texts."
    )
    learning_rate: float = option(Recipe.learning_rate, "logistic: the initial step size.", gt=0)
    decay: float = option(Recipe.decay, "logistic: the decay of the step size.", ge=0)
    l2: float = option(Recipe.l2, "logistic: the L2 penalty.", ge=0)

    def build_recipes(self, methods: str | Iterable[str] | None, is_labelled: bool = False) -> list[Recipe]:
        """Return a recipe for each of `methods`, or for all. Raise for an option that none of them uses."""
        constants = self.to_keywords(RecipeOptions)
        constants.pop("backend", None)
        if not self.standardize:
            constants.pop("standardize", None)
        recipes = build_recipes(METHODS if methods is None else methods, **constants)
        if is_labelled and self.standardize is None:  # without a bias, the descent fits the rows' offset
            return [replace(recipe, standardize=recipe.method == "logistic") for recipe in recipes]
        return recipes


class SplitOptions(Options, panel="Selection"):
    holdout: float | None = option(
        None, f"The fraction that is held out, from the end. Default: {HOLDOUT}.", gt=0, lt=1
    )
    folds: int | None = option(None, "Cross-validate with this many folds instead.", ge=2, metavar="K")
    shuffle: bool = option(False, "Split in a random order.")
    seed: int = option(0, "Seeds the shuffle and the permutations.", ge=0)
    groups: Iterable[Hashable] | None = option(
        None, "A label for each pair or text. Those that share one stay in one fold.", flag=False
    )
    rank: Literal["accuracy", "effect"] = option(
        "accuracy", "The score that selects the best candidate: accuracy or effect.", metavar="SCORE"
    )
    permutations: int = option(
        0, "The number of permutations for a p-value.", ge=0, le=MAX_PERMUTATIONS, metavar="B"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.holdout is not None and self.folds is not None:
            raise InputError(f"pass a holdout or folds, not both; got {self.holdout} and {self.folds}")

    def build_split_plan(self, default_groups: Sequence[Hashable] | None = None) -> SplitPlan:
        return SplitPlan(**{"groups": default_groups, **self.to_keywords(SplitOptions)})


class SweepOptions(SplitOptions, RecipeOptions):
    methods: Sequence[str] | None = option(
        None,
        "The methods to try, among caa, pca and logistic. Default: all that apply.",
        parse=lambda methods: tuple(recipe.method for recipe in build_recipes(methods)),
        flag="--method",
    )
