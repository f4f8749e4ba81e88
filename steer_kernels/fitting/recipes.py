"""The three methods and their constants. This module imports no torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from steer_kernels.errors import InputError

METHODS = ("caa", "pca", "logistic")
STANDARD_SQUARED_NORM = 80.0  # the target of `standardize`, at which the first logistic step is just stable
_OPTIONS_BY_METHOD = {
    "caa": (),
    "pca": ("steps", "center"),
    "logistic": ("steps", "learning_rate", "decay", "l2", "standardize"),
}


@dataclass(frozen=True)
class Recipe:
    """A method with all of its constants."""

    method: str
    steps: int
    learning_rate: float = 0.1
    decay: float = 0.01
    l2: float = 1e-4
    center: bool = True
    standardize: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """The constants that this method uses."""
        return {name: getattr(self, name) for name in _OPTIONS_BY_METHOD[self.method]}


def build_recipes(methods: str | Iterable[str], **options: Any) -> list[Recipe]:
    """Return a recipe per method, in the order of METHODS. Raise for an option that no method uses."""
    names = [methods] if isinstance(methods, str) else list(methods)
    if not names:
        raise InputError("no training method was given; expected caa, pca, or logistic")
    for name in names:
        if name not in METHODS:
            raise InputError(f'unknown training method "{name}"; expected caa, pca, or logistic')
    for option in options:
        if not any(option in _OPTIONS_BY_METHOD[name] for name in names):
            raise InputError(f'the option "{option}" does not apply to {" or ".join(names)}; remove it')

    def build_recipe(name: str) -> Recipe:
        constants = {option: value for option, value in options.items() if option in _OPTIONS_BY_METHOD[name]}
        return Recipe(name, constants.pop("steps", 64 if name == "pca" else 300), **constants)

    return [build_recipe(name) for name in METHODS if name in names]


def filter_labelled_recipes(recipes: Iterable[Recipe], named: bool) -> list[Recipe]:
    """Return `recipes` without pca. Raise if the user `named` pca, or set its option `center`."""
    if any(recipe.method == "pca" and (named or not recipe.center) for recipe in recipes):
        raise InputError("pca needs pairs; for labelled texts use caa or logistic")
    return [recipe for recipe in recipes if recipe.method != "pca"]
