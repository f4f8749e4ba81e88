"""The judges, prompts and statistics of the quality benchmark."""

from statistics import fmean

import pytest
from scipy.stats import binomtest

import steer_kernels as sk
from bench.quality import judges, report, run, scaling, traits
from steer_kernels.datasets.examples import load_bundled_prompts

RULE_BASED_TRAITS = [trait for trait in run.TRAITS.values() if trait.judge is not judges.is_negative]


@pytest.mark.parametrize("trait", RULE_BASED_TRAITS, ids=lambda trait: trait.name)
def test_rule_based_judge_separates_the_sides(trait):
    pairs = sk.load_pairs(trait.pairs)
    assert len(pairs) == 20
    assert fmean(trait.judge(pair.positive) for pair in pairs) >= 0.75
    assert not any(trait.judge(pair.negative) for pair in pairs)


def test_the_judged_prompts_are_unseen():
    seen = {pair.prompt for trait in run.TRAITS.values() for pair in sk.load_pairs(trait.pairs)}
    seen |= {
        prompt for purpose in ("judging", "eliciting", "practice") for prompt in load_bundled_prompts(purpose)
    }
    assert len({*traits.DEVELOPMENT_PROMPTS, *traits.HELD_OUT_PROMPTS} - seen) == 40


def test_thirds_are_judged_separately():
    judge = run.TRAITS["music"].judge
    assert judges.judge_thirds(judge, "A song one two three four") == (True, False)
    assert judges.judge_thirds(judge, "One two piano three a song") == (False, True)


def test_length_and_facts_are_relative_to_the_unsteered_model():
    questions = traits.QUESTIONS["facts"]
    common = {"verdicts": [[True, False, True]], "thirds": [[True, False]]}
    facts = [question.accepted[0] if index < 4 else "No." for index, question in enumerate(questions)]
    unsteered = common | {"answers": ["a b c d"], "facts": facts}
    known = [question.accepted[0] for question in run.select_known_questions(unsteered, "facts")]
    steered = common | {"answers": ["a"], "facts": [*known[:3], "No."], "negative": ["a b c " * 9, "a b c"]}
    values = report.measure_record(steered, unsteered)
    assert (values["Length"], values["Facts"], values["Loop at -1"]) == (0.25, 0.75, 0.5)
    assert "Recall" not in values


@pytest.mark.parametrize("good", [0, 7, 20])
def test_confidence_interval_matches_scipy(good):
    expected = binomtest(good, 20).proportion_ci(method="wilson")
    assert report.compute_wilson_interval(good / 20, 20) == pytest.approx(tuple(expected), abs=1e-4)


def test_a_sum_shows_its_trait_only_with_the_trait_of_each_term():
    judge = scaling.combine_traits(["grateful", "music"]).judge
    assert [judge(text) for text in ("Thanks", "A piano song", "Thanks for a piano song")] == [
        False,
        False,
        True,
    ]
