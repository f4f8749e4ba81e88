import math

from hypothesis import given
from hypothesis import strategies as st

from steer_kernels.calibration.layer_selection import LayerSelection
from steer_kernels.calibration.search import SettingSearch
from steer_kernels.evaluation.answer_metrics import Answer
from steer_kernels.evaluation.strength_search import StrengthSearch

SELECTION = LayerSelection((0,), "last")


def build_search(compute_kl, build_answer=None, kl_budget=0.5):
    def build_metric(function):
        return lambda strengths: {(key, s): function(s) for key in strengths for s in strengths[key]}

    answers = StrengthSearch(lambda keys, _: [[build_answer(s)] for s in (0, *(s for _, s in keys))])
    return SettingSearch(kl_budget, None, build_metric(float), build_metric(compute_kl), answers)


@given(scale=st.floats(-5, 5).map(lambda power: 10**power), power=st.floats(1.5, 3), kl=st.floats(0.05, 2))
def test_target_kl_is_reached_for_any_vector_scale(scale, power, kl):
    search = build_search(lambda s: math.nan if s * scale > 1e3 else (s * scale) ** power, kl_budget=kl)
    search.search_strength_for_kl([SELECTION], kl)
    assert 0.7 * kl <= search.kls[search.list_within_budget()[0]] <= kl


@given(onset=st.floats(0.3, 1.5), window=st.floats(1.9, 3))
def test_search_finds_the_window_between_no_trait_and_repetition(onset, window):
    search = build_search(
        lambda s: 0.1 * s, lambda s: Answer("", s, s >= onset, s >= onset * window, True, "")
    )
    search.measure_settings([(SELECTION, 1.0)])
    assert onset <= search.select_by_answers([(SELECTION, 1.0)])[1] < onset * window


@given(kl_budget=st.floats(1, 1.9))
def test_no_strength_over_the_budget_is_judged(kl_budget):
    search = build_search(float, lambda s: Answer("", s, 0, False, True, ""), kl_budget)
    search.measure_settings([(SELECTION, 1.0)])
    search.select_by_answers([(SELECTION, 1.0)])
    judged = [strength for _, strength in search.answer_search.metrics]
    assert judged == [strength for strength in (1, 1.18, 1.4, 1.7) if strength <= kl_budget]
