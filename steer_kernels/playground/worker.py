"""The calls to the shared model. One thread runs them in order, so no two jobs' hooks ever coexist."""

import re
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import steer_kernels as sk
from steer_kernels.models.types import Model, Tokenizer
from steer_kernels.playground.session import ChatAnswer, ChatSettings, NamedVector, Session, build_prompt
from steer_kernels.report.progress import observe_progress
from steer_kernels.text.options import ChatOptions

_MAX_NAME_LENGTH = 40


class ModelWorker:
    """The methods that run the model must be called from a job that is passed to `submit_job`."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, vectors: list[NamedVector], options: ChatOptions
    ) -> None:
        for named in vectors:
            try:
                with sk.steer(model, named.edit_type(named.vector)):
                    pass
            except sk.InputError as error:
                raise sk.InputError(f"{named.path}: {error}") from None
        self.model, self.tokenizer, self.vectors = model, tokenizer, vectors
        # Both sides need one encoding, whereas `generate` defaults to that of its vector.
        recorded = (named.vector.encoding.template_options for named in vectors if named.vector.encoding)
        self._template_options = dict(options.template_options or next(filter(None, recorded), {}))
        has_template = bool(tokenizer.chat_template or self._template_options.get("chat_template"))
        self.uses_template = has_template if options.chat is None else options.chat
        self._chat_option = options.chat
        self._executor, self._is_closed = ThreadPoolExecutor(1, "model"), False

    def submit_job[T](self, session: Session, job: Callable[[], T]) -> Future[T]:
        """Queue `job` as the session's. It raises CancelledError soon after `session.cancel_job()`."""

        def record_progress(*progress: Any) -> None:
            self._raise_if_cancelled(session)
            session.progress = progress

        def run_observed() -> T:
            with observe_progress(record_progress):
                return job()

        session.is_cancelled, session.progress = False, None
        session.job = self._executor.submit(run_observed)
        return session.job

    def close(self) -> None:
        """Cancel all jobs, and wait for the running one to notice."""
        self._is_closed = True
        self._executor.shutdown(cancel_futures=True)

    def build_keywords(self, settings: ChatSettings) -> dict[str, Any]:
        """Return the keywords of `generate`."""
        keywords: dict[str, Any] = {"max_new_tokens": settings.max_new_tokens, "chat": self.uses_template}
        if settings.temperature:
            keywords |= {"temperature": settings.temperature, "seed": settings.seed}
        # An empty mapping overrides the template options that a vector records.
        encodings = (named.vector.encoding for named, _ in settings.strengths)
        if self._template_options or any(encoding and encoding.template_options for encoding in encodings):
            keywords["template_options"] = self._template_options
        return keywords

    def generate_answers(self, session: Session) -> None:
        """Stream those answers of the last turn that are not complete."""
        *history, turn = session.turns
        for side, answer in turn.answers.items():
            if answer.status == "complete":
                continue
            self._raise_if_cancelled(session)
            settings, answer.status = answer.settings, "streaming"
            (generation,) = sk.generate(
                self.model,
                self.tokenizer,
                [build_prompt(history, side, turn.message, settings, self.uses_template)],
                settings.build_edits(),
                stream=partial(self._append_text, session, answer),
                **self.build_keywords(settings),
            )
            answer.text, answer.reasoning, answer.status = generation.final, generation.reasoning, "complete"

    def score_answers(self, session: Session, vector_name: str) -> None:
        """Score every answer with the unsteered model, so that a score reflects the text and not the edit."""
        named = next((named for named in session.vectors if named.name == vector_name), None)
        for turn in session.turns:
            for answer in turn.answers.values():
                if named is None or not answer.text.strip():
                    answer.detection = None
                elif answer.detection is None or answer.detection.trait != named.name:
                    self._raise_if_cancelled(session)
                    encoding = named.vector.detection_encoding
                    is_templated = bool(encoding and encoding.templated)
                    exchange = [
                        {"role": "user", "content": turn.message},
                        {"role": "assistant", "content": answer.text},
                    ]
                    text = exchange if is_templated else answer.text
                    (answer.detection,) = sk.detect(
                        self.model, self.tokenizer, [text], {named.name: named.vector}
                    )

    def tune_vector(self, session: Session, pairs: sk.PairSet, steps: int | None) -> sk.Tuning:
        """Tune a vector, and append it to the session's under a new name that is also a valid file name."""
        keywords: dict[str, Any] = {
            "steps": steps,
            "chat": self._chat_option,
            "template_options": self._template_options,
        }
        keywords = {name: value for name, value in keywords.items() if value not in (None, {})}
        tuning = sk.tune(self.model, self.tokenizer, pairs, **keywords)
        stem = re.sub(r"[^\w-]+", "-", pairs.trait or "").strip("-")[:_MAX_NAME_LENGTH] or "tuned"
        names = chain([stem], (f"{stem}-{number}" for number in count(2)))
        name = next(name for name in names if all(name != named.name for named in session.vectors))
        with TemporaryDirectory() as directory:
            tuning.vector.save(path := Path(directory, f"{name}.safetensors"))
            session.vectors.append(NamedVector(name, tuning.vector, path.name, path.read_bytes()))
        return tuning

    def _append_text(self, session: Session, answer: ChatAnswer, text: str) -> None:
        self._raise_if_cancelled(session)
        answer.text += text

    def _raise_if_cancelled(self, session: Session) -> None:
        if session.is_cancelled or self._is_closed:
            raise CancelledError
