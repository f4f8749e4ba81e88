"""Tiny models in vLLM, and the comparison of their log probabilities with `steer`."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from steer_kernels.models.identity import identify_model
from tests.support.models import make_tiny_model, make_tiny_tokenizer
from tests.support.serving import compute_steered_logits, save_vectors
from tests.support.steering import make_random_ids

TOLERANCE = 5e-5
BLOCK_SIZE = 32
TOKENS = make_random_ids(1, 128)[0].tolist()
ENGINE_OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "block_size": BLOCK_SIZE,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,  # less than most prompts, so prefill is chunked
    "kv_cache_memory_bytes": 2**24,
}
_SIZES = {"hidden_size": 64, "head_dim": 32}  # the smallest head that vLLM's CPU backend accepts
_FAMILY_SIZES = {
    "qwen2": {"hidden_size": 128},
    "qwen3_moe": {"moe_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4},
    "gemma3_text": {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"] * 2},
}


@dataclass
class Checkpoint:
    """A saved model, with a directory of its vectors."""

    directory: Path
    model: Any
    vectors: dict

    @classmethod
    def create(cls, directory, family, seed=0):
        model = make_tiny_model(family, seed=seed, **_SIZES | _FAMILY_SIZES.get(family, {}))
        model.save_pretrained(directory / "model")
        make_tiny_tokenizer(chat=True).save_pretrained(directory / "model")
        # vLLM gives transformers' decoder classes a `__call__` that skips hooks, and `steer` needs those.
        decoder = model.base_model
        decoder.__class__ = type("Decoder", (type(decoder),), {"__call__": torch.nn.Module.__call__})
        width = model.config.get_text_config().hidden_size
        return cls(directory, model, save_vectors(directory / "vectors", width, model=identify_model(model)))

    def get_engine_options(self, steering=None, **options):
        config = {"vectors": self.directory / "vectors", "removal_layers": "all"} | (steering or {})
        defaults = {"model": str(self.directory / "model"), "additional_config": {"steer_kernels": config}}
        return ENGINE_OPTIONS | defaults | options

    @contextmanager
    def start_engine(self, steering=None, **options):
        try:
            engine = LLM(**self.get_engine_options(steering, **options))
            try:
                yield engine
            finally:
                engine.llm_engine.engine_core.shutdown()
        finally:
            cleanup_dist_env_and_memory()

    def compute_error(self, document, prompt, answer, logprobs):
        """Return the largest difference from `steer`. `logprobs` maps token IDs to values, at each step."""
        logits = compute_steered_logits(self.model, self.vectors, document, [*prompt, *answer], len(prompt))
        expected = logits.float().log_softmax(-1)[len(prompt) - 1 : -1]
        rows = zip(expected, logprobs, strict=True)
        errors = [row[token_id] - value for row, values in rows for token_id, value in values.items()]
        return torch.stack(errors).abs().max().item()

    def assert_requests_match(self, engine, requests, token_count=3, tolerance=TOLERANCE, **prompt_fields):
        """Run (document, prompt) pairs at once, and return vLLM's outputs."""
        outputs = engine.generate(
            [{"prompt_token_ids": prompt, **prompt_fields} for _, prompt in requests],
            [make_sampling_params(document, token_count) for document, _ in requests],
            use_tqdm=False,
        )
        for (document, prompt), output in zip(requests, outputs, strict=True):
            answer = output.outputs[0]
            logprobs = [{key: value.logprob for key, value in step.items()} for step in answer.logprobs]
            error = self.compute_error(document, prompt, answer.token_ids, logprobs)
            print(f"error {error:.1e}: {document}")
            assert error < tolerance
            assert not document or self.compute_error(None, prompt, answer.token_ids, logprobs) > 0.1
        return outputs


def make_sampling_params(document, token_count=1):
    return SamplingParams(
        temperature=0,
        max_tokens=token_count,
        ignore_eos=True,
        logprobs=5,
        extra_args=None if document is None else {"steering": document},
    )
