"""Answers, scores, jobs and the generated program, without a browser."""

import copy
import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import steer_kernels as sk
from steer_kernels.playground import markup, pair_input
from steer_kernels.playground.session import (
    ChatAnswer,
    ChatSettings,
    ChatTurn,
    NamedVector,
    Session,
    build_prompt,
)
from steer_kernels.playground.snippet import format_snippet
from steer_kernels.report.tables import escape_control_characters
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.playground import CHAT_PAIRS, MARKUP, create_worker

TIMEOUT = 60  # seconds


@pytest.fixture(scope="module")
def model_and_tokenizer():
    return make_tiny_model(), make_tiny_tokenizer(chat=True)


@pytest.fixture(scope="module")
def vector(model_and_tokenizer):
    return sk.train(*model_and_tokenizer, CHAT_PAIRS)


@pytest.fixture
def worker(model_and_tokenizer, vector):
    worker = create_worker(*model_and_tokenizer, {"calm": vector})
    yield worker
    worker.close()


def answer_messages(worker, messages, settings):
    session = Session(list(worker.vectors))
    for message in messages:
        answers = {"plain": ChatAnswer(replace(settings, strengths=())), "steered": ChatAnswer(settings)}
        session.turns.append(ChatTurn(message, answers))
        worker.generate_answers(session)
    return session


@pytest.mark.parametrize("options", [{}, {"chat": False}, {"template_options": {"note": "Hi"}}])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_program_prints_the_steered_answer(
    model_and_tokenizer, vector, options, temperature, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    vectors = {"it's": vector, "removed": replace(vector.select(2), removal_only=True)}
    for name, value in vectors.items():
        value.save(f"{name}.safetensors")
    for part in model_and_tokenizer:
        part.save_pretrained("tiny")
    worker = create_worker(*model_and_tokenizer, vectors, **options)
    settings = ChatSettings(
        tuple(zip(worker.vectors, (-20, 0.5), strict=True)), "Be brief.", 6, temperature, 3
    )
    *history, turn = answer_messages(worker, ["Why?", 'So """\n\\'], settings).turns
    assert turn.answers["steered"].text != turn.answers["plain"].text
    prompt = build_prompt(history, "steered", turn.message, settings, worker.uses_template)
    program = format_snippet("tiny", {"dtype": "float32"}, settings, prompt, worker.build_keywords(settings))
    assert "sk.Ablate(sk.load('removed.safetensors'), strength=0.5)" in program
    exec(program, {})
    assert capsys.readouterr().out == turn.answers["steered"].text + "\n"


def test_both_sides_have_one_encoding_whatever_the_vectors_record(model_and_tokenizer):
    vectors = {
        note: sk.train(*model_and_tokenizer, CHAT_PAIRS, template_options={"note": note}) for note in "AB"
    }
    worker = create_worker(*model_and_tokenizer, vectors | {"plain": sk.train(*model_and_tokenizer, PAIRS)})
    settings = ChatSettings(max_new_tokens=8)
    (expected,) = sk.generate(*model_and_tokenizer, "Why?", max_new_tokens=8, template_options={"note": "A"})
    for named in worker.vectors:
        (turn,) = answer_messages(worker, ["Why?"], replace(settings, strengths=((named, 1e-9),))).turns
        assert [answer.text for answer in turn.answers.values()] == [expected.text] * 2


def test_each_side_continues_its_own_answers_and_skips_empty_ones():
    settings = ChatSettings(system_prompt="S")
    answers = {"plain": ChatAnswer(settings, text=" yes"), "steered": ChatAnswer(settings, text=" ")}
    build = partial(build_prompt, [ChatTurn("A", answers)], message="B", settings=settings)
    assert [turn["content"] for turn in build("plain", uses_template=True)] == ["S", "A", " yes", "B"]
    assert [turn["role"] for turn in build("steered", uses_template=True)] == ["system", "user"]
    assert build("plain", uses_template=False) == "S\nA yes\nB"


def test_a_vector_of_another_model_is_rejected_by_its_path(model_and_tokenizer, vector):
    with pytest.raises(sk.InputError, match=r"calm\.safetensors: the vector comes from another model"):
        create_worker(make_tiny_model(seed=1), model_and_tokenizer[1], {"calm": vector})


def test_scores_come_from_the_text_in_each_vectors_own_encoding(model_and_tokenizer):
    plain = sk.train(*model_and_tokenizer, PAIRS, chat=False)
    worker = create_worker(*model_and_tokenizer, {"plain": plain, "raw": replace(plain, levels={})})
    answers = {"plain": ChatAnswer(ChatSettings()), "steered": ChatAnswer(ChatSettings(), text="So calm.")}
    session = Session(worker.vectors, [ChatTurn("Why?", answers)])
    worker.score_answers(session, "plain")
    assert answers["plain"].detection is None
    expected = sk.detect(*model_and_tokenizer, ["So calm."], plain)[0]
    assert answers["steered"].detection.token_scores == expected.token_scores
    worker.score_answers(session, "raw")
    assert all(f"--score:{score}" in markup.format_chat(session.turns) for score in ("0.00", "1.00"))
    worker.score_answers(session, "")
    assert "token" not in markup.format_chat(session.turns)


@pytest.mark.filterwarnings("ignore:nothing steers")
def test_tuning_reports_progress_and_adds_a_vector_to_one_session(worker, monkeypatch):
    monkeypatch.setattr(sk, "tune", partial(sk.tune, strengths=[1], max_new_tokens=2))
    stages = []

    class RecordingSession(Session):
        progress = property(lambda _: None, lambda _, stage: stages.append(stage))

    session = RecordingSession(copy.deepcopy(Session(worker.vectors)).vectors)
    for trait in ("calm", "../a b"):
        job = partial(worker.tune_vector, session, sk.PairSet(tuple(CHAT_PAIRS), trait), 2)
        worker.submit_job(session, job).result(TIMEOUT)
    assert [named.path for named in session.vectors[1:]] == ["calm-2.safetensors", "a-b.safetensors"]
    assert [named.name for named in worker.vectors] == ["calm"]
    assert {("Tuning the opposite", 1, 1), ("Tuning", 1, 2)} <= set(stages)


def test_cancelled_jobs_leave_the_model_unsteered(worker):
    settings = ChatSettings(((worker.vectors[0], 20),), max_new_tokens=4)
    expected = answer_messages(worker, ["Why?"], settings).turns
    tuning, queued, is_queued = Session([]), Session([]), threading.Event()

    def tune_until_cancelled():
        assert is_queued.wait(TIMEOUT)
        tuning.is_cancelled = True
        worker.tune_vector(tuning, sk.PairSet(tuple(CHAT_PAIRS)), 2)

    jobs = [worker.submit_job(tuning, tune_until_cancelled), worker.submit_job(queued, pytest.fail)]
    queued.cancel_job()
    is_queued.set()
    for job in jobs:
        with pytest.raises(CancelledError):
            job.result(TIMEOUT)
    assert tuning.vectors == []
    assert all(parameter.requires_grad for parameter in worker.model.parameters())
    assert answer_messages(worker, ["Why?"], settings).turns == expected


class ElementRecorder(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, [name for name, _ in attributes]))

    def handle_data(self, text):
        self.text += text


@given(st.text("<>&\"'/=a;#\x00\u202e", min_size=1))
@example(MARKUP)
def test_no_text_becomes_markup(vector, text):
    def parse_fragments(text):
        named = NamedVector(text, vector, text, b"file")
        answer = ChatAnswer(ChatSettings(((named, 1),)), "complete", text, text)
        chat = markup.format_chat([ChatTurn(text, {"plain": answer, "steered": answer})])
        others = (
            markup.format_header(text),
            markup.format_progress(text, 0, 1),
            markup.format_downloads([named]),
        )
        return ElementRecorder(chat + "".join(others))

    parsed, reference = parse_fragments(text), parse_fragments("@")
    assert parsed.elements == reference.elements
    assert parsed.text == reference.text.replace("@", escape_control_characters(text))


def test_typed_lines_pair_by_their_number():
    pairs = pair_input.parse_typed_pairs("", "a, b\r\n\r\nc\n\n", "x\n\n y")
    assert list(pairs) == [sk.Pair("a, b", "x"), sk.Pair("c", "y")]
    for trait in ("formal", "gloomy", "poetic"):
        typed = pair_input.parse_typed_pairs(*pair_input.format_example_pairs(trait))
        assert typed.pairs == sk.example_pairs(trait).pairs


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (("", " ", ""), "there are no pairs"),
        (("", "a\n\nb", "x\ny\nz"), 'line 2 of "With the trait" is empty'),
        (("Q?", "a\nb", "x\ny"), r'line 2 of "Prompts \(optional\)" is empty'),
    ],
)
def test_misaligned_lines_are_rejected(columns, message):
    with pytest.raises(sk.InputError, match=message):
        pair_input.parse_typed_pairs(*columns)


def test_an_uploads_error_names_the_file_without_its_directory(tmp_path):
    (path := tmp_path / "bad.json").write_text("[1]")
    with pytest.raises(sk.InputError, match=r"^bad\.json"):
        pair_input.load_uploaded_pairs(str(path))
    with pytest.raises(sk.InputError, match="no file was uploaded"):
        pair_input.load_uploaded_pairs(None)
