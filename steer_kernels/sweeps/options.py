"""The options of `sweep_concepts`: those of `optimize` and of `tune`. This module imports no torch."""

# The options that both tasks have are redeclared with wider types.
# mypy: disable-error-code=assignment

from steer_kernels.errors import InputError
from steer_kernels.options import Options, option
from steer_kernels.probing.options import OptimizeOptions
from steer_kernels.tuning.options import TuneOptions
from steer_kernels.values.layers import Layers, parse_layers


class ConceptSweepOptions(TuneOptions, OptimizeOptions):
    tune: bool = option(False, "Run tune instead of optimize, and take its options.", panel="Tuning")
    # Both tasks have these, with different defaults.
    layers: Layers | None = option(
        None, "Blocks such as 3,8..16. Default: all, or those of tune.", check=parse_layers, metavar="LAYERS"
    )
    steps: int | None = option(None, "The iterations of pca and logistic, or the steps of tune.", ge=1)
    learning_rate: float | None = option(None, "The step size of logistic, or that of tune.", gt=0)
    seed: int = option(0, "Seeds the shuffle and the permutations, or tune's order of the pairs.", ge=0)
    judge: None = option(
        None, "Not supported: a resumed sweep could not detect a changed function.", flag=False
    )

    def __post_init__(self) -> None:
        Options.__post_init__(self)  # constraints between fields are those of the task alone
        self.build_task_options()

    def build_task_options(self) -> TuneOptions | OptimizeOptions:
        group, keywords = TuneOptions if self.tune else OptimizeOptions, self.to_keywords()
        if keywords.pop("judge", None):
            raise InputError(
                "a sweep takes no judge, since it could not tell on resuming whether that changed"
            )
        keywords.pop("tune", None)
        if unused := keywords.keys() - group.specs.keys():
            reason = "does not apply with" if self.tune else "needs"
            raise InputError(f'the option "{min(unused)}" {reason} --tune (tune=True)')
        return group(**keywords)
