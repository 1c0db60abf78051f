"""Where one iteration of a loop ends, when it has several optimizers or several backward passes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch.optim.optimizer import Optimizer

_MOST_STEPS = 50
"""An optimizer that has rested for so many steps of the others is no longer part of the loop."""


class Turns:
    """An iteration ends when every optimizer has stepped. Each is known by the parameters that it steps."""

    def __init__(self) -> None:
        self.changes = 0
        """How often an optimizer has joined or left, which makes the earlier iterations unlike the later ones."""
        self._known: list[frozenset[int]] = []
        self._stepped: list[frozenset[int]] = []

    def ends_with(self, optimizer: Optimizer) -> bool:
        own = frozenset(id(each) for group in optimizer.param_groups for each in group["params"])
        if own not in self._known:
            # One that shares parameters with an earlier one wraps or replaces it.
            others = [each for each in self._known if each.isdisjoint(own)]
            self.changes += 0 < len(others) == len(self._known)
            self._known = [*others, own]
            self._stepped = list(others)
        self._stepped.append(own)
        if len(self._stepped) > _MOST_STEPS + len(self._known):
            self._known, self.changes = list(dict.fromkeys(self._stepped)), self.changes + 1
        if ends := set(self._stepped).issuperset(self._known):
            self._stepped = []
        return ends


def period(passes: Sequence[Hashable]) -> int:
    """The length of the shortest run of passes that the rest repeat, as under gradient accumulation."""
    count = len(passes)
    return next(n for n in range(1, count + 1) if list(passes[:n]) * (count // n) == list(passes))
