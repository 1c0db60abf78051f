"""How slow work tells its caller how far it has got."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Progress = Callable[[float, float], None]
"""It is called with how much is done, and how much there is."""
T = TypeVar("T")


def counted(items: Sequence[T], progress: Progress | None) -> Iterator[T]:
    """Yields the items, and reports each as done when the next is asked for."""
    for done, item in enumerate(items, 1):
        yield item
        if progress:
            progress(done, len(items))
