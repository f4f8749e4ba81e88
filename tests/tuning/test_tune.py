import math
import runpy
import sys
from collections import Counter
from pathlib import Path
from random import Random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import steer_kernels as sk
from steer_kernels.elicitation import answer_generation
from steer_kernels.evaluation import answer_scoring
from steer_kernels.models.structure import get_blocks, get_hidden_size
from steer_kernels.text.encoding import Encoded
from steer_kernels.tuning import loss_terms
from steer_kernels.tuning.trainer import OffsetTrainer, freeze_parameters
from tests.capturing.test_families import make_cross_attention_model
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer, save_tiny_model
from tests.support.steering import WRAPPERS, snapshot_hooks
from tests.support.templates import make_conversation
from tests.support.tuning import build_loss_terms, compute_reference_gradient

pytestmark = pytest.mark.filterwarnings("ignore:nothing steers")  # a random model writes noise

TOKENIZER = make_tiny_tokenizer(chat=True)
ANSWERS = [sk.Pair(a[:9], b[:9] + "!", prompt="Look.") for a, b in PAIRS[:4]]
PROMPT_IDS = list(range(30, 60))
POSITIVES = [Encoded([*PROMPT_IDS, 7, i, 9, i + 1, 3], range(0), 32) for i in range(4)]
NEGATIVES = [Encoded([*PROMPT_IDS, 7, i, 8, 8, i, 5], range(0), 32) for i in range(4)]
REPETITIVE = [Encoded([*PROMPT_IDS, 1, 2, 3, 1, 2, 4, 1, 2, 3], range(0), 30)]


def run_tune(model, pairs=ANSWERS, **options):
    defaults = {"steps": 1, "strengths": [1], "max_new_tokens": 2}
    return sk.tune(model, TOKENIZER, pairs, **defaults | options)


def build_terms(model):
    return build_loss_terms(model, POSITIVES, NEGATIVES, NEGATIVES[:2], REPETITIVE)


def make_offsets(model):
    return 0.1 * torch.randn(2, get_hidden_size(model), generator=torch.Generator().manual_seed(0))


def compute_gradients(model, count=1):
    """Return the gradient of one term of each kind: from a full pass, then with cached lower blocks."""
    with freeze_parameters(model):
        trainer, terms = OffsetTrainer(model, [1, 2], make_offsets(model)), build_terms(model)
        first = trainer.compute_gradient(terms)
        trainer.cache_lower_blocks(terms)
        return [first, *(trainer.compute_gradient(terms) for _ in range(count - 1))]


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "gemma3", "mamba", "mixtral"])
def test_gradient_matches_full_autograd(family):
    model = make_tiny_model(family)
    texts = POSITIVES, NEGATIVES, NEGATIVES[:2], REPETITIVE
    expected = compute_reference_gradient(model, [1, 2], make_offsets(model), *texts)
    assert_close(compute_gradients(model, count=2), [expected] * 2, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_gradient_is_exact_for_texts_that_share_prefixes_across_terms(seed):
    model, random = make_tiny_model(), Random(seed)
    texts = [
        Encoded([*PROMPT_IDS[:9], *random.choices((1, 2), k=8)], range(0), random.randint(7, 12))
        for _ in range(7)
    ]
    groups = texts[:3], texts[2:5], texts[4:6], [texts[6]._replace(ids=[*texts[6].ids, 1, 1, 1, 1])]
    expected = compute_reference_gradient(model, [1, 2], make_offsets(model), *groups)
    with freeze_parameters(model):
        trainer = OffsetTrainer(model, [1, 2], make_offsets(model))
        terms = build_loss_terms(model, *groups)
        trainer.cache_lower_blocks(terms)
        assert_close(trainer.compute_gradient(terms), expected, rtol=1e-3, atol=1e-5)


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_step_is_one_pass_over_the_upper_blocks_without_a_host_read(family):
    model, passes = make_tiny_model(family), Counter()
    with freeze_parameters(model):
        trainer, terms = OffsetTrainer(model, [1, 2], make_offsets(model)), build_terms(model)
        trainer.cache_lower_blocks(terms)
        trainer.step(terms, 0.1)  # checks prefix trees, once per model
        for layer, block in enumerate(get_blocks(model)):
            block.mlp.register_forward_hook(lambda *_, layer=layer: passes.update([layer]))
        model.lm_head.register_full_backward_hook(lambda *_: passes.update(["backward"]))
        with OperationCounter() as operations:
            trainer.step(terms, 0.1)
    assert passes == {2: 1, 3: 1, "backward": 1}
    assert not operations.counts.keys() & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal"}


def test_every_step_of_tune_is_one_backward_pass():
    model, passes = make_tiny_model(max_position_embeddings=2048), []
    model.lm_head.register_forward_hook(lambda *call: passes.append(call[2].requires_grad))
    run_tune(model, steps=5, max_new_tokens=12)
    assert sum(passes) == 5 + 1  # the negative sign takes a fifth as many


def test_out_of_memory_in_the_backward_pass_preserves_the_gradient():
    model, failures = make_tiny_model(), []

    def raise_out_of_memory(gradient):
        failures.append(1)
        raise torch.OutOfMemoryError

    def limit_memory(_, __, hidden):
        if hidden.requires_grad and hidden[..., 0].numel() > 50:
            hidden.register_hook(raise_out_of_memory)

    (expected,) = compute_gradients(model)
    model.model.norm.register_forward_hook(limit_memory)
    compute_gradients(model)
    first_step_failures = len(failures)
    assert_close(compute_gradients(model, count=3), [expected] * 3, rtol=1e-3, atol=1e-5)
    assert len(failures) == 2 * first_step_failures > 0  # later steps keep the smaller budget


def test_prefetching_strengths_saves_generation_calls_and_changes_no_result(monkeypatch):
    model, generate_tokens = make_tiny_model(), answer_generation.generate_tokens

    def run_search():
        generate = Mock(wraps=generate_tokens)
        monkeypatch.setattr(answer_generation, "generate_tokens", generate)
        judge = Mock(wraps=lambda _, answers: [0] * len(answers))
        tuned = run_tune(model, strengths=None, judge=judge)
        return generate.call_count, (tuned.candidates.records(), list(tuned.answers), judge.call_args_list)

    call_count, expected = run_search()
    monkeypatch.setitem(answer_scoring._PREFETCH_ROW_COUNTS, "cpu", 96)
    prefetched_call_count, actual = run_search()
    assert actual == expected
    assert prefetched_call_count < call_count


def test_non_finite_gradient_raises():
    model = make_tiny_model()
    model.lm_head.register_full_backward_hook(lambda _, inputs, __: (inputs[0] * math.inf,))
    with pytest.raises(sk.InputError, match="the gradient is not finite"):
        run_tune(model, steps=4)


def test_pass_size_is_independent_of_the_pair_count():
    def measure_largest_logits(count):
        model, sizes = make_tiny_model(), []
        model.lm_head.register_forward_hook(
            lambda *call: sizes.append(call[2].numel() * call[2].requires_grad)
        )
        run_tune(model, [sk.Pair(f"yes {i:03}", f"no, {i:03}", "Well?") for i in range(count)], batch_size=32)
        return max(sizes)

    assert measure_largest_logits(500) == measure_largest_logits(32)


def test_repeats_are_the_tokens_that_would_complete_a_known_trigram():
    assert loss_terms.find_repeated_ngrams(REPETITIVE[0], 3) == [(5, 3), (8, 3), (8, 4)]


def test_a_tuned_vector_makes_a_model_write_the_trait(tmp_path):
    model = make_tiny_model()
    pairs = [sk.Pair("z" * 6, other, prompt) for prompt in ("Hi.", "Well?") for other in ("abcdef", "u v w.")]
    tuned = run_tune(
        model,
        pairs,
        judge=lambda _, answers: ["z" in answer for answer in answers],
        steps=10,
        learning_rate=0.05,
        strengths=None,
        max_new_tokens=3,
    )
    assert tuned.steers
    assert tuned.candidates[0].strength == 0
    assert tuned.best.good == max(row.good for row in tuned.candidates)
    tuned.vector.save(tmp_path / "tuned.gguf")
    prompts = [answer.prompt for answer in tuned.answers]
    regenerated = sk.generate(model, TOKENIZER, prompts, sk.load(tmp_path / "tuned.gguf"), max_new_tokens=3)
    assert [row.text for row in regenerated] == [answer.text for answer in tuned.answers]


def test_result_depends_on_the_seed_but_not_on_grad_mode_or_the_global_generator():
    model, state = make_tiny_model(), torch.get_rng_state()
    first = run_tune(model, steps=2, batch_size=1).vector.offsets
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(run_tune(model, steps=2, batch_size=1).vector.offsets, first, rtol=0, atol=0)
    assert not torch.equal(run_tune(model, steps=2, batch_size=1, seed=1).vector.offsets[2], first[2])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "wrap", [lambda model, _: model.train(), lambda model, _: model.bfloat16(), *WRAPPERS]
)
def test_model_is_left_unchanged(wrap, tmp_path):
    model = wrap(make_tiny_model(), tmp_path)

    def snapshot_model():
        return snapshot_hooks(model), [
            (weight.requires_grad, weight.grad, weight._version) for weight in model.parameters()
        ]

    before = snapshot_model()
    assert run_tune(model).vector.layers == (1, 2, 3)
    assert snapshot_model() == before


@pytest.mark.parametrize("nested", [False, True])
def test_4bit_gradient_approximates_the_unquantized_gradient(tmp_path, nested):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    full = make_tiny_model(hidden_size=64, head_dim=16, intermediate_size=128, initializer_range=0.05)
    full.save_pretrained(tmp_path)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    quantized = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    assert not get_blocks(quantized)[0].mlp.up_proj.weight.is_floating_point()
    sk.generate(quantized, TOKENIZER, "Look.", max_new_tokens=1)  # on some CPUs, this repacks the weights
    actual, expected = (compute_gradients(model)[0].flatten() for model in (quantized, full))
    assert torch.cosine_similarity(actual, expected, dim=0) > 0.95
    assert run_tune(quantized).vector.method == "tune"


@pytest.mark.parametrize(
    "pairs",
    [
        [(make_conversation(system="Be gloomy."), make_conversation(system="Smile!"))],
        [(make_conversation(system="Be gloomy.", user="Hi"), make_conversation(system="Smile!", user="Hi"))],
        [
            (
                make_conversation(system="Be gloomy.", user="Hi", assistant="Oh."),
                make_conversation(user="Hi", assistant="Oh."),
            )
        ],
        [
            (
                make_conversation(system="Be gloomy.", user="Hi", assistant="Alas."),
                make_conversation(user="Hi", assistant="Hello!"),
            )
        ],
    ],
)
def test_system_prompts_are_excluded_from_training_texts(pairs):
    model, terms = make_tiny_model(), []

    def record_inputs(_, args, kwargs):
        if torch.is_grad_enabled():
            terms.extend(TOKENIZER.batch_decode(kwargs["input_ids"]))

    model.register_forward_pre_hook(record_inputs, with_kwargs=True)
    assert run_tune(model, pairs).vector.encoding.templated
    assert terms
    assert not any("gloomy" in text or "Smile" in text for text in terms)


@pytest.mark.parametrize(
    ("pairs", "objective"),
    [
        (PAIRS, "auto"),
        ([(f"Be calm. {a}", f"Be furious! {a}") for a, _ in PAIRS[:2]], "auto"),
        ([("Be calm.", "Shout!")], "instruction"),
    ],
)
def test_plain_texts_tune_a_model_with_no_template(pairs, objective):
    options = {"steps": 1, "strengths": [1], "max_new_tokens": 2, "objective": objective}
    tuned = sk.tune(make_tiny_model(), make_tiny_tokenizer(), pairs, **options)
    assert tuned.vector.encoding.templated is False


def test_numpy_integers_are_accepted_and_the_vector_saves(tmp_path):
    model = make_tiny_model()
    vector = run_tune(model, seed=np.int64(1), steps=np.int32(2), batch_size=np.uint8(1)).vector
    assert_close(vector.offsets, run_tune(model, seed=1, steps=2, batch_size=1).vector.offsets)
    vector.save(tmp_path / "vector.safetensors")
    assert sk.load(tmp_path / "vector.safetensors").options["seed"] == 1


def test_levels_put_the_sides_at_scores_0_and_1():
    model = make_tiny_model()
    vector = run_tune(model, strengths=[2]).vector
    assert set(vector.levels) == set(vector.layers)
    for side, expected in (("negative", 0), ("positive", 1)):
        texts = [make_conversation(user=pair.prompt, assistant=getattr(pair, side)) for pair in ANSWERS]
        scores = [row.score for row in sk.detect(model, TOKENIZER, texts, vector)]
        assert np.mean(scores) == pytest.approx(expected, abs=1e-3)


def test_no_steering_effect_warns():
    with pytest.warns(UserWarning, match='nothing steers the model towards "odd": at best 0% of its answers'):
        tuned = run_tune(
            make_tiny_model(), sk.PairSet(tuple(ANSWERS), "odd"), judge=lambda _, texts: [0] * len(texts)
        )
    assert not tuned.steers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"learning_rate": math.nan}, "learning_rate must be"),
        ({"strengths": [0, 1]}, "greater than 0"),
        ({"step": 3}, 'unknown option "step"'),
        ({"prompts": ["look."]}, "every pair answers one of the prompts"),
        ({"objective": "instruction"}, "pair 1 has a prompt"),
        ({"pairs": PAIRS, "template_options": {"note": "Shh"}}, "template_options"),
        ({"layers": 9}, "layer 9"),
        ({"prompts": ["x" * 300]}, "prompt 1 has"),
        ({"judge": "gloomy"}, "judge must be a callable"),
        ({"judge": lambda *_: None}, "a number for each answer"),
        ({"judge": lambda *_: [1]}, "1 scores for 12 answers"),
        ({"judge": lambda _, answers: [7] * len(answers)}, "from 0 to 1"),
    ],
)
def test_invalid_input_is_rejected_before_training(options, message, monkeypatch):
    model = make_tiny_model()
    monkeypatch.setattr(OffsetTrainer, "step", lambda *_: pytest.fail("the training would be lost"))
    before = snapshot_hooks(model)
    with pytest.raises(sk.InputError, match=message):
        run_tune(model, **options)
    assert snapshot_hooks(model) == before
    assert all(weight.requires_grad for weight in model.parameters())


def test_the_demo_prints_the_strengths_and_the_texts(tmp_path, monkeypatch, capsys):
    flags = ["--model", str(save_tiny_model(tmp_path, chat=True)), "--steps", "1", "--max-new-tokens", "2"]
    monkeypatch.setattr(sys, "argv", ["demo.py", *flags])
    runpy.run_path(str(Path(__file__).parents[2] / "python/demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("on_topic", "plain", "steered"))


def test_blocks_that_text_never_reaches_are_left_out():
    model = make_cross_attention_model()
    vector = run_tune(model).vector
    assert vector.layers == (3, 4)
    assert sk.assess(model, TOKENIZER, ANSWERS, vector, [1], max_new_tokens=1).effects[0].kl > 0
    result = sk.calibrate(model, TOKENIZER, ANSWERS, strengths=[0.1], max_new_tokens=0)
    assert {row.layer for row in result.candidates} == {1, 3}
