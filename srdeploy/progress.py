"""Progress and messages from library code. Silent until a front end listens."""

import logging
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Tracker = Callable[[Iterable[Any], str, int | None], Iterable[Any]]

log = logging.getLogger("srdeploy")
tracker: ContextVar[Tracker | None] = ContextVar("tracker", default=None)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """`items`, with a progress bar where the front end draws one."""
    draw = tracker.get()
    return draw(items, description, total) if draw else items
