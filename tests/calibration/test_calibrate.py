import math

import pytest
import torch
from torch.testing import assert_close

import steer_kernels as sk
from steer_kernels.batching.cached_forward import find_cacheable_layers
from steer_kernels.calibration.search import SettingSearch
from steer_kernels.datasets.examples import TRAITS, example_pairs, load_neutral_conversations
from steer_kernels.models.loading import load_model, load_tokenizer
from steer_kernels.models.structure import get_blocks
from steer_kernels.values.vector import FINAL
from tests.support.calibration import get_candidate_scores, score_candidates_naively
from tests.support.models import FAMILIES, PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.steering import WRAPPERS, make_random_vector, snapshot_hooks

pytestmark = pytest.mark.filterwarnings("ignore:nothing steers")  # random vectors seldom steer

VECTOR = make_random_vector([0, 2, 3], scale=0.1)
NEUTRAL = ["Water boils when it is hot.", "Water is wet.", "Two and two make four."]
ANSWERS = [sk.Pair(*pair) for pair in PAIRS]
INSTRUCTIONS = [sk.Pair(f"Be calm. {text}", f"Be furious! {text}") for text, _ in PAIRS]


def make_messages(*contents, roles=("system", "user", "assistant")):
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


@pytest.fixture(scope="module")
def tokenizer():
    return make_tiny_tokenizer(chat=True)


def run_calibrate(model, tokenizer, pairs=ANSWERS, vector=VECTOR, **options):
    return sk.calibrate(
        model,
        tokenizer,
        pairs,
        vector,
        **{"strengths": [-1, 2], "neutral": NEUTRAL, "max_new_tokens": 0} | options,
    )


def assert_matches_full_passes(model, tokenizer, pairs, objective, neutral=NEUTRAL, unwrapped=None):
    result = run_calibrate(model, tokenizer, pairs, neutral=neutral, kl_budget=math.inf)
    expected = score_candidates_naively(
        unwrapped or model, tokenizer, pairs[6:], VECTOR, [-1, 2], neutral, objective
    )
    assert result.objective == objective
    assert_close(get_candidate_scores(result), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_metrics_match_one_pass_per_candidate(family, tokenizer):
    assert_matches_full_passes(make_tiny_model(family), tokenizer, ANSWERS, "answer")


@pytest.mark.parametrize(
    ("pairs", "objective"),
    [
        (INSTRUCTIONS, "instruction"),
        (
            [sk.Pair(make_messages("Calm.", "Hi", a), make_messages("Be wild.", "Hi", a)) for a, _ in PAIRS],
            "instruction",
        ),
        ([sk.Pair(a, b, prompt="Look outside.") for a, b in PAIRS], "answer"),
    ],
)
def test_both_objectives_and_conversations_match_full_passes(model, tokenizer, pairs, objective):
    assert_matches_full_passes(model, tokenizer, pairs, objective, load_neutral_conversations()[:3])


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_wrapped_models_are_calibrated_and_left_unchanged(model, tokenizer, wrap, tmp_path):
    wrapped = wrap(make_tiny_model(), tmp_path)
    before = snapshot_hooks(wrapped)
    assert_matches_full_passes(wrapped, tokenizer, ANSWERS, "answer", unwrapped=model)
    assert snapshot_hooks(wrapped) == before


@pytest.mark.parametrize("family", FAMILIES)
def test_rounding_is_not_mistaken_for_a_block_that_cannot_be_skipped(family):
    sizes = {"word_embed_proj_dim": 256} if family == "opt" else {}
    with torch.no_grad():
        assert find_cacheable_layers(make_tiny_model(family, hidden_size=256, **sizes), range(4)) == [
            0,
            1,
            2,
            3,
        ]


def test_blocks_that_share_keys_are_not_skipped(tokenizer):
    model = make_tiny_model(
        "gemma3n_text",
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        activation_sparsity_pattern=[0.0] * 4,
        vocab_size_per_layer_input=260,
        hidden_size_per_layer_input=8,
        laurel_rank=4,
    )
    with torch.no_grad():
        assert find_cacheable_layers(model, range(4)) == [3]
    assert_matches_full_passes(model, tokenizer, ANSWERS, "answer")


def test_a_block_that_the_model_loops_over_is_not_skipped(tokenizer):
    model = make_tiny_model()
    layers = get_blocks(model)
    # Block 1 runs recomputed inside block 2, as the recurrent blocks of a looped model do.
    layers[2].register_forward_pre_hook(
        lambda _, args, kwargs: ((layers[1](*args, **kwargs),), kwargs), with_kwargs=True
    )
    with torch.no_grad():
        assert find_cacheable_layers(model, range(4)) == [0]
    assert_matches_full_passes(model, tokenizer, ANSWERS, "answer")


def test_lower_blocks_and_unscored_tokens_are_not_computed_again(model, tokenizer):
    def count_tokens(strengths):
        lower, scored = [], []
        with (
            get_blocks(model)[2].mlp.register_forward_hook(
                lambda *call: lower.append(call[2][..., 0].numel())
            ),
            model.lm_head.register_forward_hook(lambda *call: scored.append(call[2][..., 0].numel())),
        ):
            pairs = [sk.Pair("A", "B", prompt="A long question, and then one letter?")]
            run_calibrate(
                model, tokenizer, pairs, layers=[2, 3], strengths=strengths, holdout=1, neutral=["ab"]
            )
        return torch.tensor([sum(lower), sum(scored)])

    count_tokens([1])  # the check of prefix trees runs once per model
    assert (count_tokens([1, 2]) - count_tokens([1])).tolist() == [0, 3 * (2 + 3)]


def test_unsteered_texts_run_once_for_the_whole_search(model, tokenizer):
    def count_unsteered_passes(**options):
        passes = []
        with get_blocks(model)[0].mlp.register_forward_hook(lambda *_: passes.append(1)):
            run_calibrate(model, tokenizer, layers=2, **options)
        return len(passes)

    count_unsteered_passes()  # the check of prefix trees runs once per model
    assert count_unsteered_passes(strengths=None) == count_unsteered_passes(strengths=[0.1])


def test_out_of_memory_preserves_the_metrics(model, tokenizer):
    def limit_memory(_, ids):
        if ids[0].numel() > 70 and len(ids[0]) > 1:
            failures.append(1)
            raise torch.OutOfMemoryError

    failures, expected = [], get_candidate_scores(run_calibrate(model, tokenizer, holdout=1))
    with model.get_input_embeddings().register_forward_pre_hook(limit_memory):
        assert_close(
            get_candidate_scores(run_calibrate(model, tokenizer, holdout=1)), expected, rtol=1e-3, atol=1e-4
        )
    assert failures


def test_with_no_text_the_saved_vector_is_the_best_score_within_budget(model, tokenizer, tmp_path):
    result = sk.calibrate(model, tokenizer, ANSWERS, kl_budget=0.05, neutral=NEUTRAL, max_new_tokens=0)
    best, rows = result.best, result.candidates
    assert [row for row in rows if row.selected] == [best]
    assert {(row.layer, row.token) for row in rows} == {(k, t) for k in (1, 2) for t in ("last", "mean")}
    assert best.score == max(row.score for row in rows if row.kl <= 0.05)
    result.vector.save(tmp_path / "result.safetensors")
    saved = sk.load(tmp_path / "result.safetensors")
    trained = sk.train(model, tokenizer, ANSWERS[:6], layers=best.band or best.layer, token=best.token)
    assert_close(saved.offsets, (best.strength * trained).offsets)  # without the held-out pairs
    recomputed = score_candidates_naively(model, tokenizer, ANSWERS[6:], saved, [1], NEUTRAL, "answer")
    assert_close(recomputed[-1], torch.tensor([best.score, best.kl]), rtol=1e-3, atol=1e-4)


def test_top_candidates_are_judged_and_the_result_reproduces_the_judged_answer(model, tokenizer):
    texts = []

    def judge(prompts, answers):
        texts.extend(answers)
        return [0.5] * len(answers)

    result = sk.calibrate(
        model, tokenizer, ANSWERS, layers=[1, 2], prompts=["Hello"], judge=judge, max_new_tokens=6
    )
    judged = [row for row in result.candidates if row.good is not None]
    assert {row.guard for row in judged if row.band == "1..3"} == {False, True}
    assert result.best.good == max(row.good for row in judged if not row.loops)
    assert all(row.within_budget for row in judged)
    assert sk.generate(model, tokenizer, "Hello", result.vector, max_new_tokens=6)[0].text in texts[1:]
    assert not result.steers  # the baseline answer "shows the trait" too


def test_repetitive_setting_is_never_selected(tokenizer):
    model, token = make_tiny_model(), tokenizer.convert_tokens_to_ids("a")
    one_letter = sk.SteeringVector.from_offsets({FINAL: model.lm_head.weight[token]}, space="embedding")
    options = {
        "kl_budget": math.inf,
        "prompts": ["Tell me a story."],
        "max_new_tokens": 6,
        "vector": one_letter,
    }

    def get_token_logit(model, *_):
        return model(torch.tensor([[1, 2]])).logits[0, -1, token]

    result = run_calibrate(model, tokenizer, strengths=[0.01, 1000], objective=get_token_logit, **options)
    assert [(row.loops, row.selected) for row in result.candidates] == [(0, True), (1, False)]
    with pytest.raises(sk.InputError, match=r"every setting degrades the model: .* repetitive"):
        run_calibrate(model, tokenizer, strengths=[1000], **options)


def test_degenerate_default_layers_are_excluded(tokenizer):
    model = make_tiny_model()
    for block in get_blocks(model)[:2]:  # the sides end alike, and these blocks do not look back
        torch.nn.init.zeros_(block.self_attn.o_proj.weight)
    pairs = [(f"{a} So.", f"{b} So.") for a, b in PAIRS]
    with pytest.warns(UserWarning, match="omitted the layers"):
        assert run_calibrate(
            model, tokenizer, pairs, None, token="last", kl_budget=math.inf
        ).vector.layers == (2,)
    with pytest.raises(sk.DegenerateError, match="layer 1"):
        run_calibrate(model, tokenizer, pairs, None, token="last", layers=[1, 2])


def test_a_vector_after_the_final_norm_is_calibrated(model, tokenizer):
    vector = make_random_vector([FINAL], space="embedding")
    result = run_calibrate(model, tokenizer, vector=vector, neutral=["ab"], kl_budget=math.inf)
    with torch.no_grad():
        baseline = model(torch.tensor([tokenizer("ab").input_ids])).logits[0].log_softmax(-1)
        steered = (baseline + model.lm_head(result.vector.offsets[FINAL])).log_softmax(-1)
    assert result.best.kl == pytest.approx(
        (baseline.exp() * (baseline - steered)).sum(-1).mean().item(), rel=1e-4
    )


def test_custom_objective_receives_the_steered_model_and_the_held_out_pairs(model, tokenizer):
    ids = torch.tensor([[1, 2, 3]])

    def get_first_logit(model, tokenizer, pairs):
        assert list(pairs) == ANSWERS[6:]
        return model(ids).logits[0, -1, 0]

    result = run_calibrate(model, tokenizer, objective=get_first_logit)
    with sk.steer(model, result.vector):
        assert result.best.score == pytest.approx(model(ids).logits[0, -1, 0].item())
    assert len({row.score for row in result.candidates}) == 8


def test_training_options_reach_the_vector_and_every_text_that_is_scored(model, tokenizer):
    pairs, starts = [sk.Pair(a, b, prompt="Look.") for a, b in PAIRS], set()

    def record_start(_, ids):
        starts.update(tokenizer.decode(row[:4]) for row in ids[0] if row[0] == tokenizer.bos_token_id)

    with model.get_input_embeddings().register_forward_pre_hook(record_start):
        result = run_calibrate(
            model, tokenizer, pairs, None, neutral=None, layers=3, template_options={"note": "Shh"}
        )
    assert result.vector.encoding.template_options == {"note": "Shh"}
    assert starts == {"<s>Shh"}


def test_a_group_is_held_out_whole(model, tokenizer):
    pairs, seen = [sk.Pair(*pair, group="abcd"[i % 4]) for i, pair in enumerate(PAIRS)], []
    run_calibrate(model, tokenizer, pairs, objective=lambda model, tokenizer, pairs: seen.append(pairs) or 0)
    assert [pair.group for pair in seen[0]] == [seen[0][0].group] * 2


def test_large_set_is_sampled_unless_holdout_is_given(model, tokenizer):
    pairs = [sk.Pair(f"Yes {i}", f"No {i}") for i in range(200)]

    def collect_scored(**options):
        seen = []
        run_calibrate(
            model, tokenizer, pairs, objective=lambda *call: seen.append(set(call[2])) or 0, **options
        )
        assert all(each == seen[0] for each in seen)
        return seen[0]

    assert len(collect_scored()) == 32
    assert collect_scored() == collect_scored() < collect_scored(holdout=0.2) == set(pairs[160:])


def test_overflowing_setting_is_never_selected(tokenizer):
    result = run_calibrate(
        make_tiny_model(dtype=torch.float16), tokenizer, strengths=[1, 1e7], kl_budget=math.inf
    )
    assert result.best.strength == 1
    assert all(math.isnan(row.kl) == (row.strength > 1) != row.within_budget for row in result.candidates)


def test_negative_best_score_warns(model, tokenizer):
    lower, higher = sorted(
        run_calibrate(model, tokenizer, layers=3, strengths=[-0.1, 0.1]).candidates, key=lambda r: r.score
    )
    assert lower.score < 0 < higher.score
    with pytest.warns(UserWarning, match="no setting within the budget steers towards the positive side"):
        run_calibrate(model, tokenizer, layers=3, strengths=[lower.strength])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kl_budget": 0}, "kl_budget must be"),
        ({"kl_budget": math.nan}, "kl_budget must be"),
        ({"kl_budget": 1e-9}, "no setting is within kl_budget=1e-09: the lowest KL"),
        ({"strengths": [0, 1]}, "strength 0"),
        ({"strengths": []}, "strengths must be a non-empty"),
        ({"objective": "best"}, "unknown objective"),
        ({"objective": lambda *_: None}, "must return one number"),
        ({"objective": lambda *_: math.nan}, "no setting got a finite score"),
        (
            {"objective": "instruction", "pairs": [(f"{i} a", f"{i} b") for i in range(4)]},
            "pair 4 do not end in the same",
        ),
        ({"pairs": ANSWERS[:3]}, "at least four pairs"),
        ({"holdout": 1, "vector": None}, "no pair to train on"),
        ({"holdout": 2}, "holdout"),
        ({"layers": 1}, "layer 1"),
        ({"token": "mean"}, 'takes no option "token"'),
        ({"vector": make_random_vector(width=8)}, "width 8"),
        ({"neutral": ["x" * 300]}, "neutral text, prompt 1 has 301 tokens"),
        ({"judge": len}, "judge has no effect with max_new_tokens=0"),
        ({"prompts": ["Hi"]}, "prompts has no effect with max_new_tokens=0"),
        ({"holdout": 1, "shuffle": True}, "shuffle has no effect"),
        ({"method": "pca"}, 'takes no option "method"'),
        ({"budget": 1}, 'unknown option "budget"'),
        ({"neutral": []}, "no prompts"),
    ],
)
def test_invalid_input_is_rejected(model, tokenizer, options, message):
    before = snapshot_hooks(model)
    with pytest.raises(sk.InputError, match=message):
        run_calibrate(model, tokenizer, **options)
    assert snapshot_hooks(model) == before


def test_the_bundled_pairs_load():
    assert [(example_pairs(trait).trait, len(example_pairs(trait))) for trait in TRAITS] == [
        (t, 20) for t in TRAITS
    ]
    with pytest.raises(sk.InputError, match="no example pairs"):
        example_pairs("neutral")


@pytest.mark.hub
def test_pretrained_model_selects_a_middle_layer_and_stays_fluent():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load_model(name, device="cpu"), load_tokenizer(name)
    result = sk.calibrate(
        model,
        tokenizer,
        example_pairs("poetic"),
        layers=[15, 29],
        strengths=[0.7, 2],
        token="last",
        max_new_tokens=0,
    )
    assert (result.best.layer, result.best.band, result.best.strength) == (15, None, 0.7)
    answers = sk.generate(model, tokenizer, "What is coffee?", result.vector, [0, 1], max_new_tokens=20)
    baseline, steered = (answer.text.split() for answer in answers)
    assert "beverage" in baseline
    assert "aroma" in steered
    assert len(set(steered)) > 0.75 * len(steered)


def test_guarded_vector_has_the_levels_of_its_own_directions(model, tokenizer, monkeypatch):
    monkeypatch.setattr(SettingSearch, "select_by_answers", lambda _, candidates: candidates[-1])
    result = sk.calibrate(
        model, tokenizer, ANSWERS, layers=[1, 2], token="last", neutral=NEUTRAL, kl_budget=9
    )
    assert result.best.guard
    negatives = [pair.negative for pair in ANSWERS[:6]]
    scores = [row.score for row in sk.detect(model, tokenizer, negatives, result.vector)]
    assert sum(scores) == pytest.approx(0, abs=1e-3)
