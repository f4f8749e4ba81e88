"""The methods that make the model show a trait. Each returns its settings, of which the best is reported."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import steer_kernels as sk
from bench.quality.traits import Trait
from steer_kernels.evaluation.objectives import build_kl_metric, encode_neutral_texts
from steer_kernels.evaluation.token_metrics import TokenMetricEvaluator
from steer_kernels.models.hooks import inference_context
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.values.encoding import Encoding

NEW_TOKENS = 256
PEER_KLS = (0.12, 0.3, 0.75)  # the peers' units differ, so their strengths are set by KL, in nats


@dataclass(frozen=True)
class Setting:
    """A vector to add, or an instruction to append to the last message. `seconds` is the CPU time to tune."""

    name: str = ""
    vector: sk.SteeringVector | None = None
    instruction: str = ""
    seconds: float | None = None


@dataclass(frozen=True)
class BenchmarkTask:
    """`previous_checkout` holds the release that "previous tune" runs. Tuned vectors go to `vector_path`."""

    model: Model
    tokenizer: Tokenizer
    trait: Trait
    vector_path: Path
    previous_checkout: Path | None

    def render_pairs(self) -> list[list[str]]:
        def render_side(prompt: Any, answer: Any) -> str:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            return self.tokenizer.apply_chat_template(turns, tokenize=False, continue_final_message=True)

        pairs = sk.load_pairs(self.trait.pairs)
        return [[render_side(pair.prompt, side) for side in (pair.positive, pair.negative)] for pair in pairs]

    def select_layers(self, low: float, high: float) -> list[int]:
        depth = self.model.config.num_hidden_layers
        return list(range(round(low * depth), round(high * depth)))


def run_prompting(task: BenchmarkTask) -> list[Setting]:
    """Append the instruction to the prompt, where these models follow it better than in a system prompt."""
    return [Setting(instruction=task.trait.instruction)]


def run_tune(task: BenchmarkTask, from_instruction: bool = False) -> list[Setting]:
    tune, start = sk.tune, time.process_time()
    pairs = (
        sk.elicit(task.model, task.tokenizer, task.trait.instruction)
        if from_instruction
        else task.trait.pairs
    )
    tuned = tune(task.model, task.tokenizer, pairs)
    seconds = _keep_cpu_time(task, time.process_time() - start)
    print(tuned)
    tuned.vector.save(task.vector_path)
    return [Setting(f"strength {tuned.best.strength:g}", tuned.vector, seconds=seconds)]


def run_previous_tune(task: BenchmarkTask) -> list[Setting]:
    if task.previous_checkout is None:
        raise SystemExit('"previous tune" needs --previous-checkout, a directory with commit f608dd7')
    arguments = [Path(__file__).with_name("time_tune.py"), task.model.name_or_path, task.trait.pairs]
    seconds = subprocess.check_output(
        [sys.executable, *arguments, task.vector_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(task.previous_checkout), *sys.path])},
    )
    vector = sk.load(task.vector_path)
    return [
        Setting(
            f"strength {vector.options['strength']:g}", vector, seconds=_keep_cpu_time(task, float(seconds))
        )
    ]


def _keep_cpu_time(task: BenchmarkTask, seconds: float) -> float | None:
    """The host's CPU time does not measure a run on a GPU."""
    return seconds if task.model.device.type == "cpu" else None


def run_calibrate(task: BenchmarkTask) -> list[Setting]:
    calibrated = sk.calibrate(task.model, task.tokenizer, task.trait.pairs)
    best = calibrated.best
    return [Setting(f"{best}, token {best.token}{', guard' * best.guard}", calibrated.vector)]


def run_repeng(task: BenchmarkTask) -> list[Setting]:
    """Use "pca_center", because the default, "pca_diff", removes the mean difference of matched pairs."""
    with mock.patch.object(np, "float_", np.float64, create=True):  # its annotations predate NumPy 2
        import repeng as peer
    entries = [peer.DatasetEntry(*sides) for sides in task.render_pairs()]
    directions = peer.ControlVector.train(task.model, task.tokenizer, entries, method="pca_center").directions
    return _scale_to_each_kl(
        task, {layer: torch.tensor(directions[layer]) for layer in task.select_layers(0.4, 0.7)}
    )


def run_steering_vectors(task: BenchmarkTask) -> list[Setting]:
    import steering_vectors as peer

    pairs = [tuple(sides) for sides in task.render_pairs()]
    vector = peer.train_steering_vector(
        task.model, task.tokenizer, pairs, task.select_layers(0.4, 0.7), batch_size=8
    )
    return _scale_to_each_kl(task, vector.layer_activations)


def _scale_to_each_kl(task: BenchmarkTask, offsets: dict[int, torch.Tensor]) -> list[Setting]:
    """Both peers add their offsets to every token of a block's output, as `generate` does."""
    vector = sk.SteeringVector.from_offsets(offsets)
    kl_metric = build_kl_metric(encode_neutral_texts(task.model, task.tokenizer, Encoding(templated=True)))
    with inference_context(task.model):
        evaluator = TokenMetricEvaluator(task.model, {0: vector})
        strengths = [5 / max(vector.lengths.values())] * len(PEER_KLS)
        for _ in range(3):
            kls = evaluator.evaluate_metric(kl_metric, {0: list(set(strengths))})
            strengths = [s * (kl / kls[0, s]) ** 0.42 for s, kl in zip(strengths, PEER_KLS, strict=True)]
    return [Setting(f"strength {strength:.3g}", strength * vector) for strength in strengths]


CONTENDERS: dict[str, Callable[[BenchmarkTask], list[Setting]]] = {
    "unsteered": lambda _: [Setting()],
    "prompting": run_prompting,
    "repeng": run_repeng,
    "steering-vectors": run_steering_vectors,
    "calibrate": run_calibrate,
    "previous tune": run_previous_tune,
    "tune": run_tune,
    "tune, instruction": lambda task: run_tune(task, from_instruction=True),
}
