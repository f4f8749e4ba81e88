"""The `steer` context manager, and its counterpart for the package's own forward passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from steer_kernels.errors import InputError, warn_user
from steer_kernels.models.hooks import Hooks
from steer_kernels.models.identity import validate_vector
from steer_kernels.models.types import Model
from steer_kernels.steering.changes import Changes, Shift
from steer_kernels.steering.editor import Editor
from steer_kernels.steering.edits import (
    Ablate,
    Add,
    Edit,
    Strength,
    Transform,
    count_strength_rows,
    plan_changes,
)
from steer_kernels.steering.overflow import OverflowDetector
from steer_kernels.steering.points import is_block_output
from steer_kernels.steering.positions import PassInputs, Positions
from steer_kernels.values.vector import FINAL, HookPoint, SteeringVector

type Steering = SteeringVector | Edit | Sequence[SteeringVector | Edit]


@contextmanager
def steer(
    model: Model,
    vector: Steering,
    strength: Strength = 1.0,
    absolute: bool = False,
    *,
    ablate: bool = False,
    positions: str | Tensor = "all",
    prompt_length: int | Sequence[int] | Tensor | None = None,
) -> Iterator[None]:
    """Steer the forward passes of `model` inside a `with` block.

    It applies to the calling thread, and to threads that start inside the block and do not steer themselves.

    Args:
        model: A causal language model. It may be compiled, offloaded or wrapped by PEFT.
        vector: Edits such as `Add` and `Ablate`, applied in order, or vectors that act at once.
        strength: Multiplies each edit's strength. A number, or one per batch row. A tensor that requires a
            gradient receives it.
        absolute: Shorthand for `Add(vector, absolute=True)`.
        ablate: Shorthand for `Ablate(vector)`.
        positions: "all", "prompt", "answer" for the last prompt token and all tokens after it, or a boolean
            mask [B or 1, T] with a column for each input token, including padding. Further columns select
            generated tokens, and tokens beyond the mask are not steered.
        prompt_length: With "prompt" or "answer", the length of the prompt in a text that already contains
            its answer, counting left padding. A number, or one per batch row.

    Returns:
        A context manager that removes its hooks on exit, also after an exception.

    Raises:
        InputError: On entry, if an argument is invalid or a vector does not fit the model. On exit, if an
            fp16 model overflowed, or if "prompt" or "answer" was used only to score texts without
            `prompt_length`.

    Example:
        ```python
        with sk.steer(model, vector, strength=2.0):
            output = model.generate(**inputs)
        ```
    """
    from steer_kernels.steering.compilation import attach_listener  # imports torch's compiler

    edits = resolve_edits(model, vector, absolute, ablate)
    with Hooks(model, inherited=True) as hooks:
        session = _Session(model, hooks, edits, strength, Positions(positions, prompt_length))
        with attach_listener(model, session, session.extra_points), session.overflow.check_on_exit():
            yield
    session.validate_usage()


class _Session:
    """The state of one `steer` block. It acts in the threads in which `hooks` is active."""

    def __init__(
        self, model: Model, hooks: Hooks, edits: Sequence[Edit], strength: Strength, positions: Positions
    ) -> None:
        self._hooks, self._edits, self._strength = hooks, edits, strength
        row_count = count_strength_rows(edits, strength)
        changes = plan_changes(edits, strength)
        self._editor = Editor(model, hooks, changes, positions, row_count)
        self.overflow = OverflowDetector(model)
        strengths = (strength, *(edit.strength for edit in edits))
        self._is_trainable = any(isinstance(value, Tensor) and value.requires_grad for value in strengths)
        self._is_detached = any(vector.detached for edit in edits for vector in edit.vectors)
        only_shifts = all(isinstance(change, Shift) for planned in changes.values() for change in planned)
        self.is_additive = only_shifts and not (self._is_trainable or self._is_detached)
        if not (self._is_trainable or any(isinstance(edit, Transform) for edit in edits)):
            self._editor.enable_kernel()
        self._mode = positions.mode
        self._infers_prompts = (
            positions.mode in ("prompt", "answer")
            and positions.prompt_length is None
            and model.get_output_embeddings() is not None
        )
        self.extra_points = {point for point in changes if not is_block_output(point)}
        self.extra_points |= {FINAL} if self._infers_prompts else set()
        self._has_steered = self._has_scored = False

    def start_pass(self, read_inputs: Callable[[], PassInputs]) -> None:
        if self._hooks.is_active():
            self._has_steered = True
            if self._is_trainable:  # each backward pass frees its graph, and an optimizer changes the values
                self._editor.changes = plan_changes(self._edits, self._strength)
            self._editor.start_pass(read_inputs)

    def visit_hidden(self, point: HookPoint, hidden: Tensor) -> Tensor:
        if not self._hooks.is_active():
            return hidden
        if point in self._editor.changes:
            hidden = self._editor.edit_hidden(point, hidden)
            if self._is_detached and torch.is_grad_enabled() and hidden.requires_grad:
                hidden.register_hook(_reject_gradient)
        if point == FINAL:
            self._has_scored |= hidden.shape[1] > 1
        elif self.overflow.layers and is_block_output(point):
            self.overflow.record_output(point, hidden)
        return hidden

    def finish_pass(self) -> None:
        if self._hooks.is_active():
            self._editor.finish_pass()

    def validate_usage(self) -> None:
        """Report a block in which the steering cannot have had its intended effect."""
        tracker = self._editor.tracker
        if self._infers_prompts and self._has_scored and tracker and not tracker.has_generated:
            raise InputError(
                f'positions="{self._mode}" treated each whole text as a prompt, but logits before its last '
                "token were computed and nothing was generated; pass prompt_length to mark where the "
                "answers start, or logits_to_keep=1 to the model if the texts are prompts"
            )
        if self._hooks.was_bypassed and not self._has_steered:
            warn_user(
                "nothing was steered, because only other threads ran the model; enter `steer` there",
            )


def _reject_gradient(_: Tensor) -> None:
    raise InputError(
        "the vector was built from a tensor that requires a gradient, but a SteeringVector is a constant; "
        "detach() that tensor, or pass a tensor as strength, which does receive its gradient"
    )


def resolve_edits(model: Model, steering: Any, absolute: bool = False, ablate: bool = False) -> list[Edit]:
    """Return the edits that the arguments of `steer` denote, validated against `model`."""
    items = steering if isinstance(steering, list | tuple) else [steering]
    if absolute and ablate:
        raise InputError("absolute does not apply to ablate=True, whose strength is the fraction removed")
    if not any(isinstance(item, Edit) for item in items):
        items = [Ablate(items) if ablate else Add(items, absolute=absolute)]
    elif absolute or ablate:
        raise InputError("absolute and ablate are for bare vectors; with edits, use Add(absolute=) or Ablate")
    edits = [item if isinstance(item, Edit) else Add(item) for item in items]
    for edit in edits:
        if type(edit).__call__ is not Edit.__call__:
            raise InputError(
                f"{type(edit).__name__} overrides __call__, which steering does not call; "
                "pass the function to Transform"
            )
        for vector in edit.vectors:
            validate_vector(model, vector, vector.site)
    return [edit._bind_layers(model) for edit in edits]


@contextmanager
def apply_changes(model: Model, changes: Changes, positions: Positions | None = None) -> Iterator[None]:
    """As `steer`, for the package's own passes: eagerly, in this thread only, and with any `Change`."""
    with Hooks(model) as hooks:
        Editor(model, hooks, changes, positions or Positions()).add_hooks(hooks)
        yield
