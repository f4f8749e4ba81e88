"""The page's layout and event handlers. A handler takes the value of each input component, by component."""

import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import CancelledError, wait
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import gradio as gr

import steer_kernels as sk
from steer_kernels.datasets.examples import TRAITS
from steer_kernels.datasets.pairs import PAIR_SUFFIXES
from steer_kernels.playground import markup, pair_input
from steer_kernels.playground.session import ChatAnswer, ChatSettings, ChatTurn, Session, build_prompt
from steer_kernels.playground.snippet import format_snippet
from steer_kernels.playground.worker import ModelWorker

type ComponentValues = dict[Any, Any]

MAX_TUNED_VECTORS = 8  # for each tab, which has this many hidden sliders
_POLL_INTERVAL = 0.1  # seconds between updates of the page
_KEEPALIVE_INTERVAL = 5  # seconds. Gradio notices a closed tab only when its handler yields.
_NO_VECTOR = ""
_EXAMPLE_MESSAGE = "Describe a walk through the city."


class PlaygroundPage:
    """`model_name` and `model_keywords` are the arguments of `from_pretrained` in the generated program."""

    def __init__(
        self, worker: ModelWorker, model_name: str, model_keywords: Mapping[str, Any], max_strength: float
    ) -> None:
        self.worker, self._format_snippet = worker, partial(format_snippet, model_name, model_keywords)
        self.blocks = gr.Blocks(title="steer_kernels playground", analytics_enabled=False, fill_width=True)
        with self.blocks:
            self._session = gr.State(Session(worker.vectors))
            gr.HTML(markup.format_header(model_name), elem_id="header")
            with gr.Row():
                with gr.Column(scale=1, min_width=270):
                    self._add_controls(max_strength)
                with gr.Column(scale=4), gr.Tabs():
                    with gr.Tab("Chat"):
                        self._add_chat()
                    with gr.Tab("Tune a vector"):
                        self._add_tuning()
                    with gr.Tab("Python") as self._python_tab:
                        self._snippet = gr.Code(language="python", show_label=False, wrap_lines=True)
            self._connect_events()

    def _add_controls(self, max_strength: float) -> None:
        vectors = self.worker.vectors
        self._vector_hint = gr.HTML(
            markup.format_notice("There is no vector yet. Tune one, or restart with --vector."),
            visible=not vectors,
        )
        with gr.Group(elem_id="sliders"):
            self._sliders = [
                gr.Slider(0, 1, 0, step=0.05, label=f"{named.name} (fraction removed)")
                if named.vector.removal_only
                else gr.Slider(-max_strength, max_strength, float(not index), step=0.05, label=named.name)
                for index, named in enumerate(vectors)
            ] + [
                gr.Slider(-max_strength, max_strength, 0, step=0.05, visible=False)
                for _ in range(MAX_TUNED_VECTORS)
            ]
        self._scorer = gr.Dropdown(
            _list_scorers(Session(vectors)), value=_NO_VECTOR, label="Colour tokens by", filterable=False
        )
        with gr.Accordion("Decoding", open=False):
            defaults = ChatSettings()
            self._decoding = {
                "system_prompt": gr.Textbox("", label="System prompt", lines=2),
                "max_new_tokens": gr.Slider(1, 2048, defaults.max_new_tokens, step=1, label="New tokens"),
                "temperature": gr.Slider(0, 2, defaults.temperature, step=0.05, label="Temperature"),
                "seed": gr.Number(defaults.seed, label="Seed for sampling", precision=0, minimum=0),
            }

    def _add_chat(self) -> None:
        self._chat = gr.HTML(markup.format_chat([]), elem_id="chat", apply_default_css=False)
        with gr.Row(elem_id="composer", equal_height=True):
            self._message = gr.Textbox(
                "", label="Message", placeholder=_EXAMPLE_MESSAGE, container=False, max_lines=6, scale=20
            )
            self._send = gr.Button("Send", variant="primary", min_width=70)
            self._regenerate = gr.Button("Regenerate", min_width=115)
            self._stop_chat = gr.Button("Stop", min_width=70, interactive=False)
            self._clear = gr.Button("Clear", min_width=70)
        self._chat_notice = gr.HTML(elem_id="chat-notice")

    def _add_tuning(self) -> None:
        with gr.Row():
            self._trait = gr.Textbox("", label="Name", placeholder="tuned", max_lines=1)
            self._steps = gr.Number(0, label="Steps (0: automatic)", precision=0)
        with gr.Tabs():
            with gr.Tab("Type pairs"):
                with gr.Row(elem_id="pairs"):
                    self._pair_columns = [
                        gr.Textbox("", label=label, placeholder="One text per line", lines=12, max_lines=12)
                        for label in pair_input.COLUMN_LABELS.values()
                    ]
                with gr.Row():
                    self._tune_typed = gr.Button("Tune on these pairs", variant="primary")
                    self._examples = {trait: gr.Button(f"Example: {trait}") for trait in TRAITS}
            with gr.Tab("Upload pairs"):
                self._upload = gr.File(
                    label="CSV, TSV, JSON, Parquet or xlsx, with the columns positive, negative and prompt",
                    file_types=sorted(PAIR_SUFFIXES),
                    elem_id="upload",
                )
                self._tune_uploaded = gr.Button("Tune on this file", variant="primary")
        with gr.Row(equal_height=True):
            self._tuning_notice = gr.HTML(elem_id="tuning-notice", scale=20)
            self._stop_tuning = gr.Button("Stop tuning", scale=0, min_width=130, interactive=False)
        self._downloads = gr.HTML(elem_id="downloads")

    def _connect_events(self) -> None:
        settings: list[Any] = [*self._sliders, *self._decoding.values()]
        self._idle_controls = [
            *(self._send, self._regenerate, self._clear, self._scorer),
            *(self._tune_typed, self._tune_uploaded),
        ]
        self._busy_controls = [self._stop_chat, self._stop_tuning]
        controls = [*self._idle_controls, *self._busy_controls]
        # By default, the browser tracks the status of every output, even if the progress is hidden.
        progress = {"show_progress": "hidden", "show_progress_on": self._vector_hint}
        listen: Any = partial(gr.on, concurrency_limit=None, api_visibility="private", **progress)

        inputs = {self._session, self._message, self._scorer, *settings}
        outputs = [self._chat, self._chat_notice, self._message, *controls]
        listen([self._send.click, self._message.submit], self._send_message, inputs, outputs)
        listen(self._regenerate.click, self._regenerate_answers, inputs, outputs)
        listen(self._clear.click, self._clear_chat, {self._session}, outputs)
        listen(self._scorer.change, self._colour_tokens, {self._session, self._scorer}, outputs)

        inputs = {self._session, self._trait, self._steps}
        outputs = [self._tuning_notice, self._downloads, self._vector_hint, *self._sliders, *controls]
        listen(self._tune_typed.click, self._tune_vector, inputs | {*self._pair_columns}, outputs)
        listen(self._tune_uploaded.click, self._tune_vector, inputs | {self._upload}, outputs)
        for trait, button in self._examples.items():
            listen(button.click, partial(_load_example, trait), None, [self._trait, *self._pair_columns])

        listen(
            [button.click for button in self._busy_controls], Session.cancel_job, self._session, queue=False
        )
        # Without preprocessing, a number that is still being typed raises no error.
        triggers = [self._python_tab.select, *(component.change for component in settings)]
        inputs = {self._session, *settings}
        listen(
            triggers,
            self._build_snippet,
            inputs,
            self._snippet,
            trigger_mode="always_last",
            queue=False,
            preprocess=False,
        )
        # Gradio deletes the state of a closed tab only if that state has been an output.
        listen(self.blocks.load, lambda session: session, self._session, self._session)

    def _read_settings(self, values: ComponentValues) -> ChatSettings:
        pairs = zip(values[self._session].vectors, self._sliders, strict=False)
        strengths = tuple((named, values[slider]) for named, slider in pairs if values[slider])
        decoding = {name: values[component] for name, component in self._decoding.items()}
        return ChatSettings(strengths, **{name: value for name, value in decoding.items() if value})

    def _send_message(self, values: ComponentValues) -> Iterator[ComponentValues]:
        session, message = _get_idle_session(values[self._session]), values[self._message]
        if not message.strip():
            yield {self._chat_notice: markup.format_notice("Type a message first.")}
            return
        yield {self._message: ""}
        turns = session.turns
        yield from self._answer_message(values, turns, message)
        if session.turns is turns:
            yield {self._message: message}

    def _regenerate_answers(self, values: ComponentValues) -> Iterator[ComponentValues]:
        if not (turns := _get_idle_session(values[self._session]).turns):
            yield {self._chat_notice: markup.format_notice("Send a message first.")}
            return
        yield from self._answer_message(values, turns[:-1], turns[-1].message, turns[-1].answers["plain"])

    def _answer_message(
        self, values: ComponentValues, history: list[ChatTurn], message: str, plain: ChatAnswer | None = None
    ) -> Iterator[ComponentValues]:
        """Replace the chat with `history` and a new turn. Restore it if the job fails before any text."""
        session, settings = values[self._session], self._read_settings(values)
        plain_settings = replace(settings, strengths=())
        if not (plain and plain.status == "complete" and plain.settings == plain_settings):
            plain = ChatAnswer(plain_settings)
        turn = ChatTurn(message, {"plain": plain, "steered": ChatAnswer(settings)})
        pending = [answer for answer in turn.answers.values() if answer.status != "complete"]
        previous_turns, session.turns = session.turns, [*history, turn]

        def answer_and_score() -> None:
            self.worker.generate_answers(session)
            self.worker.score_answers(session, values[self._scorer])

        updates = yield from self._run_job(session, answer_and_score, self._chat_notice)
        for answer in pending:
            answer.status = "complete" if answer.status == "complete" else "stopped"
        if all(answer.status == "stopped" and not answer.text for answer in pending):
            session.turns = previous_turns
        yield updates | {self._chat: markup.format_chat(session.turns)}

    def _colour_tokens(self, values: ComponentValues) -> Iterator[ComponentValues]:
        session = _get_idle_session(values[self._session])
        job = partial(self.worker.score_answers, session, values[self._scorer])
        updates = yield from self._run_job(session, job, self._chat_notice)
        yield updates | {self._chat: markup.format_chat(session.turns)}

    def _clear_chat(self, values: ComponentValues) -> ComponentValues:
        _get_idle_session(values[self._session]).turns = []
        return {self._chat: markup.format_chat([]), self._chat_notice: ""}

    def _tune_vector(self, values: ComponentValues) -> Iterator[ComponentValues]:
        session, path = _get_idle_session(values[self._session]), values.get(self._upload)
        index = len(session.vectors)

        def load_and_tune() -> str:
            if index == len(self._sliders):
                raise sk.InputError(
                    f"the limit is {MAX_TUNED_VECTORS} tuned vectors; download them, and open a new tab"
                )
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                if self._upload in values:
                    pairs = pair_input.load_uploaded_pairs(path)
                else:
                    pairs = pair_input.parse_typed_pairs(*(values[box] for box in self._pair_columns))
                pairs = replace(pairs, trait=values[self._trait].strip() or pairs.trait)
                tuning = self.worker.tune_vector(session, pairs, values[self._steps] or None)
            lines = [
                f"Tuned {session.vectors[index].name} on {len(pairs)} pairs: at strength 1, "
                f"{tuning.best.good:.0%} of the judged answers are good.",
                "Download it before you leave the page.",
            ]
            lines += [f"Warning: {item.message}" for item in caught if issubclass(item.category, UserWarning)]
            return pair_input.remove_upload_directory("\n".join(lines), path)

        updates = yield from self._run_job(session, load_and_tune, self._tuning_notice)
        if len(session.vectors) > index:  # the new vector steers alone
            updates |= dict.fromkeys(self._sliders[:index], 0)
            updates[self._sliders[index]] = gr.update(
                label=session.vectors[index].name, value=1, visible=True
            )
            updates[self._scorer]["choices"] = _list_scorers(session)
            updates[self._downloads] = markup.format_downloads(session.vectors)
            updates[self._vector_hint] = gr.update(visible=False)
        yield updates

    def _run_job(
        self, session: Session, job: Callable[[], str | None], notice: gr.HTML
    ) -> Generator[ComponentValues, None, ComponentValues]:
        """Yield updates until `job` ends. Return the last one, with the job's message or its error."""
        future = self.worker.submit_job(session, job)
        try:
            yield self._toggle_controls(is_busy=True) | {notice: ""}
            sent: ComponentValues = {}
            sent_time = monotonic()
            while not future.done():
                if notice is self._chat_notice:
                    updates = {self._chat: markup.format_chat(session.turns), notice: ""}
                else:
                    updates = {notice: markup.format_progress(*session.progress or ("Starting", 0, 0))}
                if not future.running():
                    updates[notice] = markup.format_notice("Waiting for the model.")
                if updates != sent or monotonic() > sent_time + _KEEPALIVE_INTERVAL:
                    sent, sent_time = updates, monotonic()
                    yield updates
                wait([future], _POLL_INTERVAL)
            outcome = markup.format_notice(future.result() or "")
        except GeneratorExit:  # the tab was closed
            session.cancel_job()
            raise
        except CancelledError:
            outcome = markup.format_notice("Stopped.")
        except sk.InputError as error:
            outcome = markup.format_notice(f"Error: {error}", is_error=True)
        except Exception as error:
            logging.getLogger(__name__).exception("a request failed")
            outcome = markup.format_notice(f"{type(error).__name__}: see the server's log.", is_error=True)
        return self._toggle_controls(is_busy=False) | {notice: outcome}

    def _toggle_controls(self, is_busy: bool) -> ComponentValues:
        return {control: gr.update(interactive=not is_busy) for control in self._idle_controls} | {
            control: gr.update(interactive=is_busy) for control in self._busy_controls
        }

    def _build_snippet(self, values: ComponentValues) -> str:
        settings = self._read_settings(values)
        *history, turn = values[self._session].turns or [ChatTurn(_EXAMPLE_MESSAGE, {})]
        prompt = build_prompt(history, "steered", turn.message, settings, self.worker.uses_template)
        return self._format_snippet(settings, prompt, self.worker.build_keywords(settings))


def _get_idle_session(session: Session) -> Session:
    if session.job and not session.job.done():
        raise gr.Error("Wait for the running request, or stop it.", print_exception=False)
    return session


def _load_example(trait: str) -> list[str]:
    return [trait, *pair_input.format_example_pairs(trait)]


def _list_scorers(session: Session) -> list[tuple[str, str]]:
    names = [named.name for named in session.vectors if named.vector.space == "residual"]
    return [("nothing", _NO_VECTOR), *zip(names, names, strict=True)]
