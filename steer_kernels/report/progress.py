"""Progress bars on stderr, which appear only if the work lasts."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

type ProgressObserver = Callable[[str, int, int], object]  # receives a bar's description, count and total

_SUPPRESSED = ContextVar("progress_suppressed", default=False)
_OBSERVER: ContextVar[ProgressObserver | None] = ContextVar("progress_observer", default=None)


class _ObservedBar(tqdm):
    """Reports to an observer instead of stderr."""

    def __init__(self, observer: ProgressObserver, description: str, total: int) -> None:
        super().__init__(total=total, disable=True)
        self._observer, self._description = observer, description
        self.update(0)

    def update(self, n: Any = 1) -> None:
        self.n += n
        self._observer(self._description, self.n, self.total)


def create_progress_bar(total: int, description: str | None, unit: str = "it") -> tqdm:
    """Return a bar for a `with` block. It appears after a delay, and updates rarely if stderr is a file."""
    if description is not None and not _SUPPRESSED.get() and (observer := _OBSERVER.get()):
        return _ObservedBar(observer, description, total)
    delay, interval = (1.0, 0.1) if sys.stderr.isatty() else (5.0, 5.0)
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        delay=delay,
        mininterval=interval,
        leave=False,
        disable=description is None or _SUPPRESSED.get(),
    )


def clear_progress_bar(bar: tqdm) -> None:
    """Clear the line of a visible `bar` for a message. The next update redraws it."""
    if not bar.disable and bar.last_print_t > bar.start_t:
        bar.clear()


@contextmanager
def suppress_progress() -> Iterator[None]:
    """Disable the progress bars that are created inside the block."""
    token = _SUPPRESSED.set(True)
    try:
        yield
    finally:
        _SUPPRESSED.reset(token)


@contextmanager
def observe_progress(observer: ProgressObserver) -> Iterator[None]:
    """Report the block's progress bars to `observer` instead of drawing them. It can raise to cancel."""
    token = _OBSERVER.set(observer)
    try:
        yield
    finally:
        _OBSERVER.reset(token)
