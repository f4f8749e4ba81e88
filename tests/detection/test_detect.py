from dataclasses import replace
from threading import Event

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.detection import planning
from steer_kernels.detection.scorer import attach_token_levels, select_detection_layer
from steer_kernels.text import prefetch
from steer_kernels.text.encoding import encode_texts
from steer_kernels.values.encoding import Encoding
from steer_kernels.values.model_info import ModelInfo
from steer_kernels.values.vector import FINAL, Levels
from tests.support.models import PAIRS, WIDTH, compute_block_outputs, make_tiny_model, make_tiny_tokenizer

CHAT, NO_BOS = make_tiny_tokenizer(chat=True), make_tiny_tokenizer(bos=False)
TEXTS = [side for pair in PAIRS for side in pair]
LONG = " ".join(TEXTS[:6])


@pytest.fixture(scope="module")
def model():
    return make_tiny_model()


def make_vector(seed=0, layer=1, **encoding):
    direction = torch.randn(WIDTH, generator=torch.Generator().manual_seed(seed))
    fields = {"levels": {layer: Levels(-0.5, 1.5)}, "encoding": Encoding(**encoding), "trait": f"v{seed}"}
    return sk.SteeringVector.from_offsets({layer: direction}, **fields)


def compute_expected_scores(model, ids, vector):
    (layer,) = vector.layers
    return (compute_block_outputs(model, ids)[layer] @ vector.directions[layer] + 0.5) / 2


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tokens", [True, False])
@pytest.mark.parametrize("options", [{}, {"token": "mean"}, {"chat": True}, {"token": -2}])
def test_training_texts_score_one_and_zero_on_average(model, options, tokens):
    vector = sk.train(model, CHAT, PAIRS, **options)
    rows = sk.detect(model, CHAT, TEXTS, vector, tokens=tokens)
    assert_close(rows.scores.view(-1, 2).mean(0), [1.0, 0.0])
    assert [(row.text, row.flagged) for row in rows] == [
        (t, s > 0.5) for t, s in zip(TEXTS, rows.scores, strict=True)
    ]
    assert_close(sk.detect(model, CHAT, TEXTS, 5 * vector).scores, rows.scores)
    assert_close(sk.detect(model, CHAT, TEXTS, -vector).scores, 1 - rows.scores)


@given(
    st.lists(st.text("ab é.", min_size=1, max_size=12).map(str.strip).filter(bool), min_size=1, max_size=5)
)
def test_token_scores_match_an_unbatched_pass(model, texts):
    vector = make_vector()
    for row, text in zip(sk.detect(model, CHAT, texts, vector), texts, strict=True):
        assert "".join(row.tokens) == text
        assert_close(row.token_scores, compute_expected_scores(model, CHAT.encode(text), vector)[1:])
        assert (row.score, len(row.tokens)) == (row.token_scores[-1], len(row.token_scores))


def test_conversation_tokens_are_those_of_the_last_message(model):
    turns = [{"role": "user", "content": "How?"}, {"role": "assistant", "content": "Well"}]
    (row,) = sk.detect(model, CHAT, turns, make_vector(token="mean"))
    assert row.tokens == list("Well")
    assert_close(row.score, sum(row.token_scores) / 4)


@pytest.mark.parametrize("tokens", [True, False])
def test_a_first_token_is_read_after_a_separator(model, tokens):
    vector = make_vector()
    word, letter = sk.detect(model, NO_BOS, ["sea", "s"], vector, tokens=tokens)
    after_bos, in_place = (
        compute_expected_scores(model, CHAT.encode("s"), vector),
        compute_expected_scores(model, NO_BOS.encode("sea"), vector),
    )
    assert_close([word.score, letter.score], [in_place[-1], after_bos[-1]])
    if tokens:
        assert (word.tokens, letter.tokens) == (list("sea"), ["s"])
        assert_close(word.token_scores, [after_bos[-1], *in_place[1:]])
    else:
        assert word.tokens == word.token_scores == []


@pytest.mark.parametrize("tokens", [True, False])
def test_multiple_vectors_match_separate_calls(model, tokens, monkeypatch):
    vectors = [
        make_vector(0),
        make_vector(1, layer=3, longest=20),
        make_vector(2, token="mean"),
        make_vector(3, layer=0, longest=70),
        make_vector(4, chat=True, longest=20),
    ]
    texts = [*TEXTS[:4], LONG, " ".join(TEXTS[:3])]
    separate = [sk.detect(model, CHAT, texts, vector, tokens=tokens) for vector in vectors]
    expected = [
        (rows[text].score, rows[text].token_scores) for text in range(len(texts)) for rows in separate
    ]
    monkeypatch.setattr(prefetch, "CHUNK_SIZE", 4)
    rows = sk.detect(model, CHAT, texts, vectors, tokens=tokens, token_budget=40)
    assert [(row.trait, row.layer) for row in rows[-5:]] == [(v.trait, v.layers[0]) for v in vectors]
    for row, (score, token_scores) in zip(rows, expected, strict=True):
        assert_close([row.score, *row.token_scores], [score, *token_scores])


def test_vectors_share_passes_and_skip_later_blocks(model):
    calls = []
    with (
        model.model.layers[1].register_forward_hook(lambda *_: calls.append(1)),
        model.model.layers[2].register_forward_hook(lambda *_: pytest.fail("a later block ran")),
    ):
        sk.detect(model, CHAT, TEXTS, make_vector(), share_prefixes=False)
        passes = len(calls)
        sk.detect(
            model, CHAT, TEXTS, [make_vector(i, longest=40 + i) for i in range(100)], share_prefixes=False
        )
    assert len(calls) == 2 * passes


def make_conversation(text):
    return [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": text}]


def make_templated_text(text):
    return CHAT.apply_chat_template(make_conversation(text), tokenize=False)


@pytest.mark.parametrize("wrap_text", [str, make_conversation, make_templated_text])
def test_a_long_text_is_the_mean_of_its_sentences(model, wrap_text):
    vector = make_vector(longest=24)
    sentences = sk.detect(model, CHAT, list(map(wrap_text, TEXTS[:6])), vector).scores[:, 0]
    lengths = torch.tensor([len(text) + 1.0 for text in TEXTS[:5]] + [len(TEXTS[5])])
    (row,) = sk.detect(model, CHAT, [wrap_text(LONG)], vector)
    assert_close(row.score, sentences @ lengths / lengths.sum())
    (whole,) = sk.detect(model, CHAT, [wrap_text(LONG)], vector, token="last")
    assert row.token_scores == whole.token_scores
    assert whole.score == whole.token_scores[-1] != row.score


def test_a_text_beyond_the_context_can_be_read_only_in_segments(model):
    texts, vector = ["Hi", f"{LONG} " * 3], make_vector(longest=24)
    with pytest.raises(sk.InputError, match=r"text 2 has \d+ tokens, more than the model's context"):
        sk.detect(model, CHAT, texts, vector)
    assert sk.detect(model, CHAT, texts, vector, tokens=False)[1].score == pytest.approx(
        sk.detect(model, CHAT, LONG, vector)[0].score, abs=0.02
    )


def test_a_vector_without_levels_gives_raw_projections(model):
    vector = replace(make_vector(), levels={}, encoding=None)
    (row,) = sk.detect(model, CHAT, "The sea", {"old": vector})
    assert_close(
        row.score, compute_block_outputs(model, CHAT.encode("The sea"))[1, -1] @ vector.directions[1]
    )
    assert (row.trait, row.flagged) == ("old", None)


@pytest.mark.parametrize(
    ("accuracies", "layer"), [({}, 4), ({1: 1.0, 3: 0.99, 4: 0.9, 7: 1.0}, 3), ({7: 0.8, 4: 0.7}, 7)]
)
def test_detection_layer_selection(accuracies, layer):
    offsets = dict.fromkeys(range(8), torch.ones(4))
    assert select_detection_layer(sk.SteeringVector.from_offsets(offsets, accuracies=accuracies)) == layer


@pytest.mark.parametrize(
    ("texts", "vector", "message"),
    [
        (["a"], [], "needs a SteeringVector"),
        (["a"], "calm.safetensors", "needs a SteeringVector"),
        (["a", " "], make_vector(), "empty"),
        (["a"], replace(make_vector(), levels={1: Levels(1.0, 1.0)}), "same level"),
        (["a"], replace(make_vector(), model=ModelInfo(layer_count=9)), "another model"),
        (["a"], sk.SteeringVector.from_offsets({FINAL: torch.ones(WIDTH)}, space="embedding"), "no block"),
    ],
)
def test_invalid_arguments_are_rejected(model, texts, vector, message):
    with pytest.raises(sk.InputError, match=message):
        sk.detect(model, CHAT, texts, vector)


def test_non_finite_activations_are_rejected():
    model = make_tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data.fill_(torch.inf)
    with pytest.raises(sk.InputError, match="not finite"):
        sk.detect(model, CHAT, "The sea", make_vector())


MARKUP = "[red]<img src=x>$a$ :sun: \x1b[2J end"


def test_html_output_escapes_tokens(model):
    from html import unescape
    from re import sub

    page = sk.detect(model, CHAT, MARKUP, {"<b>": make_vector()})._repr_html_()
    assert "<img" not in page
    assert "\x1b" not in page
    assert unescape(sub("<[^>]*>", "", page)).startswith("<b> ")
    assert unescape(sub("<[^>]*>", "", page)).endswith(MARKUP.replace("\x1b", r"\x1b"))
    assert page.count("background:#ff") == len(MARKUP)


@pytest.mark.parametrize("terminal", [True, False])
def test_terminal_output_escapes_tokens(model, capsys, monkeypatch, terminal):
    from rich.text import Text

    for name, value in {
        "TTY_COMPATIBLE": str(int(terminal)),
        "TERM": "xterm-256color",
        "NO_COLOR": "",
    }.items():
        monkeypatch.setenv(name, value)
    vector = replace(make_vector(), levels={1: Levels(-0.01, 0.01)})
    sk.detect(model, CHAT, MARKUP, vector).show()
    printed = capsys.readouterr().out
    assert ("\x1b[" in printed, "⟦" in printed) == (terminal, not terminal)
    plain = Text.from_ansi(printed).plain.replace("⟦", "").replace("⟧", "")
    assert plain.splitlines()[1] == MARKUP.replace("\x1b", r"\x1b")


def test_rows_support_slicing_and_data_frames(model):
    import pandas as pd

    rows = sk.detect(model, CHAT, TEXTS * 4, make_vector())
    assert list(rows[3:7][::-2]) == [rows[6], rows[4]]
    assert "background" in rows[:1]._repr_html_()
    assert repr(rows).endswith("and 14 more rows")
    frame = pd.DataFrame(rows.records())
    assert frame.score.tolist() == rows.scores[:, 0].tolist()
    assert frame.equals(pd.DataFrame(list(rows))[frame.columns])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenn": "mean"}, 'unknown option "tokenn"'),
        ({"layer": 1}, 'did you mean "layers"'),
        ({"layers": 2}, "layer 2"),
        ({"tokens": "no"}, "tokens must be"),
        ({"template_options": {"note": "N"}}, "template_options has no effect"),
    ],
)
def test_options_without_an_effect_are_rejected(model, options, message):
    with pytest.raises(sk.InputError, match=message):
        sk.detect(model, CHAT, "The sea", make_vector(), **options)


def test_the_requested_layer_is_read(model):
    vector = sk.train(model, CHAT, PAIRS)
    for layer in (0, 3):
        rows = sk.detect(model, CHAT, TEXTS, vector, layers=layer)
        assert {row.layer for row in rows} == {layer}
        assert_close(rows.scores, sk.detect(model, CHAT, TEXTS, vector.select(layer)).scores)


def test_token_scores_use_the_token_levels(model):
    vector = replace(make_vector(), token_levels={1: Levels(0.25, 0.75)})
    projections = compute_block_outputs(model, CHAT.encode("The sea"))[1, 1:] @ vector.directions[1]
    (last,), (mean,) = (sk.detect(model, CHAT, "The sea", vector, token=token) for token in (None, "mean"))
    assert_close([last.score, mean.score], [(projections[-1] + 0.5) / 2, 2 * projections.mean() - 0.5])
    assert_close([last.token_scores, mean.token_scores], (2 * projections - 0.5).expand(2, -1))


def test_token_levels_that_would_invert_the_scores_are_dropped():
    vector = make_vector()
    rows = torch.zeros(1, 1, WIDTH)
    means = torch.outer(torch.tensor([2.0, 3.0]), vector.directions[1])[None]
    ordered, inverted = (sk.Activations(rows, rows, (1,), token_means=m) for m in (means, means.flip(1)))
    vector = attach_token_levels(vector, ordered)
    assert_close(vector.token_levels[1], [2.0, 3.0])
    assert not attach_token_levels(vector, inverted).token_levels
    assert not attach_token_levels(vector, None).token_levels


def test_tokenisation_overlaps_with_the_forward_pass(model, monkeypatch):
    """The first pass waits for the second chunk's tokenisation, which itself waits for that pass to start."""
    is_running, is_encoded = Event(), Event()

    def encode_after_start(tokenizer, texts, *arguments, **keywords):
        if texts == TEXTS[2:4]:
            assert is_running.wait(60)
            is_encoded.set()
        return encode_texts(tokenizer, texts, *arguments, **keywords)

    def wait_for_encoding(*_):
        is_running.set()
        assert is_encoded.wait(60)

    expected = sk.detect(model, CHAT, TEXTS[:4], make_vector()).scores
    monkeypatch.setattr(prefetch, "CHUNK_SIZE", 2)
    monkeypatch.setattr(planning, "encode_texts", encode_after_start)
    with model.model.layers[0].register_forward_hook(wait_for_encoding):
        assert_close(sk.detect(model, CHAT, TEXTS[:4], make_vector()).scores, expected)


@pytest.mark.parametrize("call", ["train", "optimize", "set_threshold", "saved activations"])
def test_tokens_of_the_training_texts_score_one_and_zero_on_average(model, call, tmp_path):
    pairs = [sk.Pair(f"Zz, zz {i}.", f"Aa, aa {i}.", "Well?") for i in range(5)]
    if call == "saved activations":
        sk.capture(model, CHAT, pairs, layers=1).save(tmp_path / "activations.safetensors")
        vector = sk.train(tmp_path / "activations.safetensors")
    elif call == "optimize":
        vector = sk.optimize(model, CHAT, pairs, layers=1).vector
    else:
        vector = sk.train(model, CHAT, pairs, layers=1)
    if call == "set_threshold":
        vector = sk.set_threshold(model, CHAT, pairs, replace(vector, levels={}))
    vector.save(tmp_path / "vector.safetensors")
    texts = [make_conversation(side) for pair in pairs for side in (pair.positive, pair.negative)]
    rows = sk.detect(model, CHAT, texts, sk.load(tmp_path / "vector.safetensors"))
    assert_close(torch.tensor([row.token_scores for row in rows]).view(5, 2, -1).mean((0, 2)), [1.0, 0.0])
    assert_close(rows.scores.view(5, 2).mean(0), [1.0, 0.0])
