"""What a sweep computes for one concept, and which candidates it reports: `optimize` or `tune`.

A task's `digest_inputs` are the options that can change a vector. No layer after `last_layer` can.
"""

from dataclasses import fields, replace
from typing import Any

from steer_kernels.datasets.labelled import Labelled
from steer_kernels.models.layers import resolve_model_layers
from steer_kernels.models.structure import get_blocks
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.probing.optimize import optimize
from steer_kernels.probing.options import OptimizeOptions
from steer_kernels.sweeps.directories import STRENGTHS_KEY, SUMMARY_KEY
from steer_kernels.sweeps.options import ConceptSweepOptions
from steer_kernels.tuning.options import TuneOptions
from steer_kernels.tuning.tune import TuningCandidate, tune
from steer_kernels.values.candidates import Candidate
from steer_kernels.values.pairs import PairSet
from steer_kernels.values.vector import SteeringVector


class OptimizeTask:
    header = (*(field.name for field in fields(Candidate)), "pairs", "p_value")

    def __init__(self, model: Model, tokenizer: Tokenizer, options: OptimizeOptions) -> None:
        site = options.site or "residual"
        layers = resolve_model_layers(model, options.layers, site)
        self.model, self.tokenizer, self.options, self.last_layer = model, tokenizer, options, layers[-1]
        recipes, splits = options.select_recipes(is_labelled=False), options.build_split_plan()
        # Without the batching options, so that changing them after running out of memory loses no work.
        self.digest_inputs = [layers, options.resolve_encoding(), recipes, splits, options.backend, site]
        self.digest_inputs.append(options.standardize)  # None and False differ on labelled texts

    def compute_vector(self, texts: PairSet | Labelled) -> SteeringVector:
        result = optimize(self.model, self.tokenizer, texts, **self.options.to_keywords())
        summary = {"pairs": len(texts), "ties": result.ties, "p_value": result.p_value}
        return replace(result.vector, options={**result.vector.options, SUMMARY_KEY: summary})

    def list_candidates(self, vector: SteeringVector) -> list[dict[str, Any]]:
        """Only the selected row has a p-value."""
        summary = vector.options[SUMMARY_KEY]
        return [
            vars(row) | summary | ({} if row.selected else {"p_value": None}) for row in vector.candidates
        ]


class TuneTask:
    header = (*(field.name for field in fields(TuningCandidate)), "pairs")

    def __init__(self, model: Model, tokenizer: Tokenizer, options: TuneOptions) -> None:
        layer_count = len(get_blocks(model))
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.last_layer = resolve_model_layers(model, "all")[-1]
        self.digest_inputs = ["tune", vars(options) | {"layers": options.resolve_layers(layer_count)}]

    def compute_vector(self, texts: PairSet | Labelled) -> SteeringVector:
        result = tune(self.model, self.tokenizer, texts, **self.options.to_keywords())
        summary = {"pairs": len(texts), "verdict": "steers" if result.steers else "does not steer"}
        # `vector.candidates` can hold only layers and methods, so the strengths go in the options.
        records = {SUMMARY_KEY: summary, STRENGTHS_KEY: result.candidates.records()}
        return replace(result.vector, options={**result.vector.options, **records})

    def list_candidates(self, vector: SteeringVector) -> list[dict[str, Any]]:
        return [row | vector.options[SUMMARY_KEY] for row in vector.options[STRENGTHS_KEY]]


type SweepTask = OptimizeTask | TuneTask


def build_task(model: Model, tokenizer: Tokenizer, sweep_options: ConceptSweepOptions) -> SweepTask:
    if isinstance(options := sweep_options.build_task_options(), TuneOptions):
        return TuneTask(model, tokenizer, options)
    return OptimizeTask(model, tokenizer, options)
