"""The state of one browser tab. No visitor's data is stored anywhere else."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

import steer_kernels as sk
from steer_kernels.values.pairs import Text

type Side = Literal["plain", "steered"]


@dataclass(frozen=True, eq=False)
class NamedVector:
    """A vector with its slider's label. `path` is its file, or the name under which `file_bytes` download."""

    name: str
    vector: sk.SteeringVector
    path: str
    file_bytes: bytes | None = field(default=None, repr=False)

    @property
    def edit_type(self) -> type[sk.Edit]:
        return sk.Ablate if self.vector.removal_only else sk.Add


@dataclass(frozen=True)
class ChatSettings:
    """The page's controls. `strengths` omits the vectors at strength 0."""

    strengths: tuple[tuple[NamedVector, float], ...] = ()
    system_prompt: str = ""
    max_new_tokens: int = 128
    temperature: float = 0.0
    seed: int = 0

    def build_edits(self) -> list[sk.Edit]:
        return [named.edit_type(named.vector, strength) for named, strength in self.strengths]


@dataclass
class ChatAnswer:
    """One side's answer. `text` grows while it streams, and excludes `reasoning` once it is complete."""

    settings: ChatSettings
    status: Literal["waiting", "streaming", "stopped", "complete"] = "waiting"
    text: str = ""
    reasoning: str = ""
    detection: sk.Detection | None = None


@dataclass
class ChatTurn:
    message: str
    answers: dict[Side, ChatAnswer]


@dataclass
class Session:
    """`vectors` starts with the server's own, which are shared. The visitor's tuned vectors follow."""

    vectors: list[NamedVector]
    turns: list[ChatTurn] = field(default_factory=list)
    job: Future[Any] | None = None
    is_cancelled: bool = False
    progress: tuple[str, int, int] | None = None  # the description, count and total of the current stage

    def cancel_job(self) -> None:
        """Remove the job from the queue or, if it has started, ask it to stop."""
        self.is_cancelled = True
        if self.job:
            self.job.cancel()

    def __deepcopy__(self, _: object) -> "Session":
        """Gradio deep-copies the initial session for each tab, which need not copy any tensor."""
        return Session(list(self.vectors))


def build_prompt(
    history: Sequence[ChatTurn], side: Side, message: str, settings: ChatSettings, uses_template: bool
) -> Text:
    """Return the prompt that continues one side's chat. It omits the turns with an empty answer."""
    messages = [("system", settings.system_prompt)] if settings.system_prompt else []
    for turn in history:
        if (answer := turn.answers[side].text).strip():
            messages += [("user", turn.message), ("assistant", answer)]
    messages.append(("user", message))
    if uses_template:
        return [{"role": role, "content": content} for role, content in messages]
    # Without a template, an answer is the continuation of its message.
    return "".join(content if role == "user" else f"{content}\n" for role, content in messages)
