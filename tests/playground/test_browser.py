"""The page in headless Chromium, with two visitors."""

import shutil
import threading
from functools import partial

import pytest

import steer_kernels as sk
from steer_kernels.report.progress import create_progress_bar
from steer_kernels.report.tables import escape_control_characters
from tests.support.models import PAIRS, make_tiny_model, make_tiny_tokenizer
from tests.support.playground import CHAT_PAIRS, MARKUP, create_worker, serve_worker

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium")
TIMEOUT = 120  # seconds
TOKEN_COUNT = 12
LAST_ELEMENT_BY_TAB = {
    "Chat": "#composer",
    "Tune a vector": "button:text('Stop tuning')",
    "Upload pairs": "button:text('Tune on this file')",
    "Python": ".cm-content",
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")]


class Visitor:
    """A tab, which records script errors and the requests that fail or leave `url`."""

    def __init__(self, context, url):
        self.page, self.problems = context.new_page(), []
        page, record = self.page, self.problems.append
        page.set_default_timeout(1000 * TIMEOUT)
        page.on("pageerror", record)
        page.on("console", lambda message: "Content Security Policy" in message.text and record(message.text))
        page.on("request", lambda request: request.url.startswith((url, "blob:")) or record(request.url))
        page.on("response", lambda response: response.status < 400 or record(response.url))
        page.goto(url)
        page.get_by_role("button", name="Decoding").click()
        self.set_slider("New tokens", TOKEN_COUNT)

    def set_slider(self, label, value):
        self.page.get_by_label(f"number input for {label}", exact=True).fill(str(value))

    def click_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def open_tab(self, name):
        """Gradio mounts a tab's components when it first opens, and resets them in the next frame."""
        self.page.get_by_role("tab", name=name).click()
        expect(self.page.locator(LAST_ELEMENT_BY_TAB[name])).to_be_visible()
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def send_message(self, message):
        self.page.get_by_label("Message", exact=True).fill(message)
        self.click_button("Send")

    def clear_chat(self):
        self.open_tab("Chat")
        self.click_button("Clear")
        expect(self.page.locator(".answer")).to_have_count(0)

    def expect_answers(self, side, texts):
        shown = [escape_control_characters(text.strip(), keep="\n\t") for text in texts]
        expect(self.page.locator(f".answer.{side}.complete .text")).to_have_text(shown)
        expect(self.page.get_by_role("button", name="Send")).to_be_enabled()


@pytest.fixture(scope="module")
def worker():
    model, tokenizer = make_tiny_model(max_position_embeddings=1024), make_tiny_tokenizer(chat=True)
    calm = sk.train(model, tokenizer, CHAT_PAIRS)
    return create_worker(model, tokenizer, {"calm": calm, MARKUP: -calm})


@pytest.fixture(scope="module")
def open_visitors(worker):
    expect.set_options(timeout=1000 * TIMEOUT)
    with playwright.sync_playwright() as driver, serve_worker(worker) as url:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        context = browser.new_context(viewport={"width": 1280, "height": 900})
        yield Visitor(context, url), Visitor(context, url)


@pytest.fixture
def visitors(open_visitors):
    yield open_visitors
    for visitor in open_visitors:
        assert visitor.problems == []
        assert visitor.page.evaluate("window.injected") is None
        visitor.clear_chat()


def generate_chat(worker, messages, vector=None, strength=1):
    """Return the library's own answer to each message in turn."""
    chat = []
    for message in messages:
        chat.append({"role": "user", "content": message})
        (answer,) = sk.generate(
            worker.model, worker.tokenizer, [chat], vector, strength, max_new_tokens=TOKEN_COUNT
        )
        chat.append({"role": "assistant", "content": answer.text})
    return [turn["content"] for turn in chat[1::2]]


def test_two_visitors_get_their_own_chats_and_steering(worker, visitors):
    calm, messages = worker.vectors[0].vector, (["Why?", "How so?"], ["Why?", "When?"])
    steered = [generate_chat(worker, messages[0], calm, 30), generate_chat(worker, messages[1], calm, -30)]
    plain = [generate_chat(worker, chat) for chat in messages]
    assert len({steered[0][0], steered[1][0], plain[0][0]}) == 3
    visitors[0].set_slider("calm", 30)
    visitors[1].set_slider("calm", -30)
    for count in (1, 2):
        for visitor, chat in zip(visitors, messages, strict=True):
            visitor.send_message(chat[count - 1])
        for index, visitor in enumerate(visitors):
            visitor.expect_answers("plain", plain[index][:count])
            visitor.expect_answers("steered", steered[index][:count])
            expect(visitor.page.locator(".user-message")).to_have_text(messages[index][:count])


def test_a_slider_changes_the_answer_and_the_python_and_tokens_are_coloured(worker, visitors):
    visitor, calm = visitors[0], worker.vectors[0].vector
    page, (expected,) = visitor.page, generate_chat(worker, ["Why?"], calm, -20)
    visitor.set_slider("calm", 0)
    visitor.send_message("Why?")
    visitor.expect_answers("steered", generate_chat(worker, ["Why?"]))
    visitor.set_slider("calm", -20)
    visitor.click_button("Regenerate")
    visitor.expect_answers("steered", [expected])

    page.get_by_label("Colour tokens by").click()
    page.get_by_role("option", name="calm").click()
    tokens = page.locator(".steered .token")
    expect(tokens.first).to_be_attached()
    exchange = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": expected}]
    scores = sk.detect(worker.model, worker.tokenizer, [exchange], calm)[0].token_scores
    assert tokens.evaluate_all("spans => spans.map(span => span.title)") == [f"{s:.2f}" for s in scores]
    colours = tokens.evaluate_all("spans => spans.map(span => getComputedStyle(span).backgroundColor)")
    assert len(set(colours)) > 1
    page.get_by_label("Colour tokens by").click()
    page.get_by_role("option", name="nothing").click()
    expect(tokens).to_have_count(0)

    visitor.open_tab("Python")
    expect(page.locator(".cm-content")).to_contain_text("sk.Add(sk.load('calm.safetensors'), strength=-20)")
    visitor.set_slider("calm", 1.5)
    expect(page.locator(".cm-content")).to_contain_text("strength=1.5")


def test_markup_streams_as_text_and_stop_releases_the_model(visitors, monkeypatch):
    generate = sk.generate

    def stream_until_cancelled(*arguments, stream, **keywords):
        monkeypatch.setattr(sk, "generate", generate)
        stream(MARKUP)
        for _ in range(20 * TIMEOUT):
            threading.Event().wait(0.05)
            stream("")

    monkeypatch.setattr(sk, "generate", stream_until_cancelled)
    first, second = visitors
    first.set_slider(MARKUP, 1)
    first.send_message(MARKUP)
    expect(first.page.locator(".streaming .text")).to_have_text(MARKUP)
    expect(first.page.locator(".user-message")).to_have_text(MARKUP)
    expect(first.page.locator(".steered .labels")).to_contain_text(f"{MARKUP} +1")
    second.send_message("Why?")
    expect(second.page.locator("#chat-notice")).to_have_text("Waiting for the model.")
    first.click_button("Stop")
    expect(first.page.locator(".plain.stopped .text")).to_have_text(MARKUP)
    expect(second.page.locator(".answer.complete")).to_have_count(2)
    first.set_slider(MARKUP, 0)


def test_a_message_that_exceeds_the_context_is_returned_with_the_error(visitors):
    page, message = visitors[0].page, "word " * 300
    visitors[0].send_message(message)
    expect(page.locator("#chat-notice")).to_contain_text("more than the model's context of 1024")
    expect(page.get_by_label("Message", exact=True)).to_have_value(message)
    expect(page.locator(".answer")).to_have_count(0)


def test_a_tuned_vector_steers_and_downloads_for_its_visitor_only(worker, visitors, monkeypatch, tmp_path):
    tune, has_shown_progress = partial(sk.tune, strengths=[1], max_new_tokens=2), threading.Event()

    def tune_after_progress(*arguments, **keywords):
        with create_progress_bar(24, "Tuning") as bar:
            bar.update(5)
            assert has_shown_progress.wait(TIMEOUT)
        return tune(*arguments, **keywords)

    monkeypatch.setattr(sk, "tune", tune_after_progress)
    visitor, other = visitors
    page, notice = visitor.page, visitor.page.locator("#tuning-notice")
    visitor.open_tab("Tune a vector")
    page.get_by_label("Steps").fill("1")
    page.get_by_label("Name").fill("still")
    page.get_by_label("With the trait").fill("\n".join(pair[0] for pair in PAIRS))
    visitor.click_button("Tune on these pairs")
    expect(notice).to_contain_text('line 1 of "Without the trait" is empty')
    page.get_by_label("Without the trait").fill("\n".join(pair[1] for pair in PAIRS))
    visitor.click_button("Tune on these pairs")
    expect(notice).to_have_text("Tuning: 5 of 24")
    has_shown_progress.set()
    expect(notice).to_contain_text("Tuned still on 8 pairs")

    visitor.open_tab("Upload pairs")
    rows = "".join(f"{pair.prompt},{pair.positive},{pair.negative}\n" for pair in CHAT_PAIRS[:6])
    (tmp_path / "pairs.csv").write_text(f"prompt,positive,negative\n{rows}")
    page.locator("#upload input[type=file]").set_input_files(tmp_path / "pairs.csv")
    expect(page.locator("#upload .file-preview")).to_be_visible()
    visitor.click_button("Tune on this file")
    expect(notice).to_contain_text("Tuned still-2 on 6 pairs")
    with page.expect_download() as download:
        page.get_by_text("Download still-2.safetensors").click()
    download.value.save_as(path := tmp_path / download.value.suggested_filename)

    visitor.open_tab("Chat")
    visitor.set_slider("still-2", 40)
    visitor.send_message("Why?")
    expected = generate_chat(worker, ["Why?"], sk.load(path), 40)
    assert expected != generate_chat(worker, ["Why?"])
    visitor.expect_answers("steered", expected)
    page.get_by_label("Colour tokens by").click()
    page.get_by_role("option", name="still-2").click()
    expect(page.locator(".steered .labels")).to_contain_text("still-2 score")
    assert "still-2" not in other.page.content()
    assert "still-2" not in other.page.request.get(other.page.url).text()  # the page of a new visitor
