"""The options of `train` and `optimize`. This module imports no torch."""

from steer_kernels.capturing.options import CaptureOptions, SiteOptions
from steer_kernels.errors import InputError
from steer_kernels.fitting.options import RecipeOptions, SplitOptions, SweepOptions
from steer_kernels.fitting.recipes import Recipe, filter_labelled_recipes
from steer_kernels.options import Options, option
from steer_kernels.values.layers import Layers, parse_layers

_DEFAULT_HEAD_COUNT = 48  # of LLaMA-7B's 1,024 in arXiv:2306.03341


class LayerOptions(Options):
    layers: Layers = option(
        "all",
        "Blocks counted from 0, such as 12, -1 or 3,8..16. A range excludes its end.",
        check=parse_layers,
        metavar="LAYERS",
    )


class TrainOptions(RecipeOptions, CaptureOptions, LayerOptions):
    method: str = option("caa", "caa, pca or logistic.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.select_recipe(is_labelled=False)

    def select_recipe(self, is_labelled: bool) -> Recipe:
        recipes = self.build_recipes(self.method, is_labelled)
        return (filter_labelled_recipes(recipes, True) if is_labelled else recipes)[0]


class SiteTrainOptions(TrainOptions, SiteOptions):
    """The options of `train`. `calibrate` has the others too, but trains on the residual stream only."""


class OptimizeOptions(SweepOptions, CaptureOptions, SiteOptions, LayerOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.select_recipes(is_labelled=False)
        self.build_split_plan()

    def select_recipes(self, is_labelled: bool) -> list[Recipe]:
        recipes = self.build_recipes(self.methods, is_labelled)
        return filter_labelled_recipes(recipes, self.methods is not None) if is_labelled else recipes


class HeadOptions(SplitOptions, TrainOptions):
    method: str = option("caa", "The probe that ranks the heads: caa, pca or logistic.")
    head_count: int | None = option(
        None, f"The number of heads to select. Default: {_DEFAULT_HEAD_COUNT}, or a quarter if fewer.", ge=1
    )

    def resolve_head_count(self, total_count: int) -> int:
        """Return the number of heads to select among `total_count`."""
        if self.head_count and self.head_count > total_count:
            raise InputError(f"head_count={self.head_count} exceeds the {total_count} heads of these layers")
        return self.head_count or min(_DEFAULT_HEAD_COUNT, max(total_count // 4, 1))
