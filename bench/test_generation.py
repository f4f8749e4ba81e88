"""`generate` against `model.generate` with plain hooks, and on a GPU against transformers' compiled cache.

On a CPU, `-k mixed`, `-k limit` and `-k single` select the three workloads. They run without oneDNN, so that
the results hold on any processor. The prompts of "mixed" are model-written: a third each are open-ended,
ask for one sentence, or ask for a fact.
"""

from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import steer_kernels as sk
from bench import capture_models
from bench.measure import CUDA, NO_ONEDNN, record_benchmark
from steer_kernels.datasets.examples import load_bundled_prompts
from steer_kernels.models.structure import get_blocks
from tests.support.steering import make_random_vector

OURS = "steer_kernels" if CUDA else NO_ONEDNN
STOCK, CUDNN = "model.generate", "model.generate, cuDNN attention allowed"
COMPILED = "model.generate, compiled static cache, unsteered"
# Hidden size, MLP size, blocks, and whether the head is tied, of Llama 3.1 8B and Llama 3.2 1B.
LLAMAS = {"8b": (4096, 14336, 32, False), "1b": (2048, 8192, 16, True)}
GPU_WORKLOADS = [("8b", 1, 100), ("8b", 32, 100), ("8b", 256, 64), ("1b", 1, 100), ("1b", 32, 100)]
PROMPT_LENGTH = 40


@contextmanager
def add_with_plain_hooks(model, vector):
    with ExitStack() as stack:
        for layer, offset in vector.offsets.items():
            offset = offset.to(model.device, model.dtype)
            hook = get_blocks(model)[layer].register_forward_hook(lambda _, __, output, x=offset: output + x)
            stack.enter_context(hook)
        yield


def make_vector(model):
    """A small offset at every block, as `train` gives by default."""
    return make_random_vector(range(len(get_blocks(model))), width=model.config.hidden_size, scale=0.002)


def list_chat_prompts():
    """48 prompts: a third each ask for an open-ended text, a single sentence and a fact."""
    countries = (
        "France Japan Kenya Peru Canada Egypt Italy India Norway Chile Spain China Ghana Cuba Iran Mali"
    )
    things = "rain bread music glass chess honey steel tides maps salt clocks rivers paper wool kites bridges"
    return [
        *[text for use in ("judging", "eliciting", "practice") for text in load_bundled_prompts(use)][:16],
        *(f"Describe {thing} in one sentence." for thing in things.split()),
        *(f"What is the capital of {country}?" for country in countries.split()),
    ]


def build_llama(size, device="cuda"):
    """Random weights, and a tokenizer with a word for each token and no stop token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    width, mlp_width, layer_count, is_tied = LLAMAS[size]
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layer_count,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=is_tied,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return model, PreTrainedTokenizerFast(tokenizer_object=backend)


def build_gpu_contenders(model, tokenizer, prompt_count, token_count):
    """The prompts are random, so they share no prefix. Each contender returns the answers' texts."""
    generator, vector = torch.Generator().manual_seed(0), make_vector(model)
    prompts = tokenizer.batch_decode(
        torch.randint(3, 128256, (prompt_count, PROMPT_LENGTH), generator=generator)
    )

    def run_ours(count=token_count):
        return [row.text for row in sk.generate(model, tokenizer, prompts, vector, max_new_tokens=count)]

    def run_unsteered(count, **options):
        ids = tokenizer(prompts, return_tensors="pt").input_ids.to(model.device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, pad_token_id=0, **options
        )
        return tokenizer.batch_decode(output[:, PROMPT_LENGTH:])

    def run_with_cudnn(count=token_count):
        with add_with_plain_hooks(model, vector):
            return run_unsteered(count)

    def run_stock(count=token_count):
        """torch may choose cuDNN attention, which builds a plan for each new length."""
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return run_with_cudnn(count)

    def run_compiled(count=token_count):
        return run_unsteered(count, cache_implementation="static")

    return {OURS: run_ours, STOCK: run_stock, CUDNN: run_with_cudnn, COMPILED: run_compiled}


if CUDA:

    @pytest.fixture(scope="module")
    def llama(request):
        return request.param, *build_llama(request.param)

    @pytest.mark.parametrize(
        ("llama", "prompt_count", "token_count", "contender"),
        [
            pytest.param(*workload, contender, id=f"{workload[0]}_x{workload[1]}_{label}")
            for workload in GPU_WORKLOADS
            for label, contender in [
                ("ours", OURS),
                ("stock", STOCK),
                ("cudnn", CUDNN),
                ("compiled", COMPILED),
            ]
            if contender != COMPILED or workload[1] < 256
        ],
        indirect=["llama"],
        scope="module",
    )
    def test_gpu(benchmark, llama, prompt_count, token_count, contender):
        """Each contender is warmed at full length, so its graphs, kernels and attention plans exist."""
        size, model, tokenizer = llama
        run = build_gpu_contenders(model, tokenizer, prompt_count, token_count)[contender]
        torch.compiler.reset()  # or a second batch size would be compiled with dynamic shapes
        assert {len(text.split()) for text in run()} == {token_count}
        group = f"generate {token_count} tokens, llama-{size}, {prompt_count} prompts"
        record_benchmark(benchmark, run, group, contender, rounds=3 if contender in (OURS, COMPILED) else 1)

else:

    @pytest.mark.parametrize("contender", [OURS, STOCK], ids=["ours", "stock"])
    @pytest.mark.parametrize("workload", ["single", "mixed", "limit"])
    def test_cpu(benchmark, workload, contender):
        """Only the mixed workload has a stop token. In the others, every answer reaches the limit."""
        model, tokenizer = capture_models.load_benchmark_model("smollm2")
        prompts = list_chat_prompts()
        prompts, token_count = (prompts[:1], 64) if workload == "single" else (prompts, 256)
        vector, chats = make_vector(model), [[{"role": "user", "content": prompt}] for prompt in prompts]
        if workload != "mixed":
            model.generation_config.eos_token_id = tokenizer.eos_token = None

        def run_ours(count=token_count):
            return [row.text for row in sk.generate(model, tokenizer, prompts, vector, max_new_tokens=count)]

        def run_stock(count=token_count):
            texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
            inputs = tokenizer(
                texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt"
            )
            with add_with_plain_hooks(model, vector):
                output = model.generate(**inputs, max_new_tokens=count, do_sample=False)
            return tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

        if contender == OURS:
            assert run_ours(3) == run_stock(3)
        description = {"single": "1 prompt", "mixed": "answers of mixed length", "limit": "all to the limit"}
        group = f"generate up to {token_count} tokens, smollm2, " + ("48 prompts, " * (workload != "single"))
        run = run_ours if contender == OURS else run_stock
        record_benchmark(
            benchmark, run, group + description[workload], contender, 3 if workload == "single" else 1
        )
