"""vLLM's throughput with and without the plug-in. The target is within 3% of plain vLLM.

It needs a GPU of 40 GB and the `vllm` extra, but no network: the weights are random.
"""

from contextlib import contextmanager
from importlib.util import find_spec

import pytest
from transformers import AutoConfig

from bench.measure import CUDA, record_benchmark
from tests.support.steering import make_random_ids, make_random_vector

pytestmark = pytest.mark.skipif(not (CUDA and find_spec("vllm")), reason="needs a CUDA device and vLLM")

MODEL_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
ENGINE_OPTIONS = {"dtype": "bfloat16", "max_model_len": 1024}  # compiled, with CUDA graphs
WORKLOADS = [(1, 128, 256), (256, 512, 128)]  # request count, prompt length and answer length
LAYERS = {
    "vllm": None,
    "steer_kernels, 1 layer": [16],
    "steer_kernels, 8 layers": range(12, 20),
    "steer_kernels, 32 layers": range(32),
}


@contextmanager
def start_engine(directory, family, layers):
    from vllm import LLM

    config = AutoConfig.for_model(family, architectures=[f"{family.title()}ForCausalLM"], **MODEL_SIZES)
    config.save_pretrained(directory / "model")
    for seed, name in enumerate("ab" if layers else ""):
        make_random_vector(layers, seed, config.hidden_size).save(directory / f"{name}.safetensors")
    engine = LLM(
        str(directory / "model"),
        load_format="dummy",
        skip_tokenizer_init=True,
        additional_config={"steer_kernels": {"vectors": directory}} if layers else {},
        **ENGINE_OPTIONS,
    )
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


# Llama has transformers' blocks. Qwen3 has vLLM's, whose two outputs the hook must add.
@pytest.fixture(
    scope="module", params=[(family, name) for family in ("llama", "qwen3") for name in LAYERS], ids="-".join
)
def served(request, tmp_path_factory):
    family, contender = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        with start_engine(tmp_path_factory.mktemp(family), family, LAYERS[contender]) as engine:
            yield engine, family, contender


@pytest.mark.parametrize(("request_count", "prompt_length", "answer_length"), WORKLOADS)
def test_throughput(benchmark, served, request_count, prompt_length, answer_length):
    """Every request has a strength of its own, and every second one also ablates."""
    from vllm import SamplingParams

    engine, family, contender = served
    prompts = [{"prompt_token_ids": ids} for ids in make_random_ids(request_count, prompt_length).tolist()]
    parameters = [
        SamplingParams(
            temperature=0,
            max_tokens=answer_length,
            ignore_eos=True,
            detokenize=False,
            extra_args={
                "steering": {"edits": [{"add": "a", "strength": 1 + i / 256}, {"ablate": "b"}][: 1 + i % 2]}
            },
        )
        for i in range(request_count)
    ]

    def generate_answers():
        assert engine.reset_prefix_cache()
        return engine.generate(prompts, parameters, use_tqdm=False)

    assert {len(output.outputs[0].token_ids) for output in generate_answers()} == {answer_length}
    group = f"vLLM, {family} 8B, {request_count} requests of {prompt_length} + {answer_length} tokens"
    record_benchmark(benchmark, generate_answers, group, contender, rounds=5)
