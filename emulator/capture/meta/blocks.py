"""Runs one block of each kind, and passes over the others, which the trace then counts as its repeats."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from emulator.trace.paths import inside
from emulator.trace.schema import Trace

_FEWEST = 4
_NUMBERS_A_BLOCK = re.compile("idx|index|layer_(id|num)")

_Recipe = Callable[[list[Any]], Any]
"""Makes a block's result from its arguments, without running it."""


class Repeats:
    """The first and the last block of a list always run, since the model may treat them differently.

    So does any block whose results are not shaped like its arguments. `passed_over` is told of each of the rest.
    """

    def __init__(self, model: nn.Module, passed_over: Callable[[], None]) -> None:
        self._passed_over = passed_over
        self._kinds: dict[Hashable, tuple[str, _Recipe]] = {}
        self._calls = Counter[str]()
        self._stands_in: dict[str, str] = {}
        watched: set[str] = set()
        for path, blocks in model.named_modules():
            if _is_stack(blocks) and not inside(path, watched):
                watched.add(path)
                for name, block in list(blocks.named_children())[1:-1]:
                    kind = path, _structure(block)
                    vars(block)["forward"] = partial(self._run, f"{path}.{name}", kind, block.forward)

    @property
    def hold(self) -> bool:
        """A block that runs twice cannot be repeated, nor stand for one that does."""
        return all(self._calls[path] == 1 for pair in self._stands_in.items() for path in pair)

    def _run(
        self, path: str, kind: Hashable, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._calls[path] += 1
        given = tree_flatten((args, kwargs))[0]
        kind = kind, tuple(map(_outline, given))
        if kind in self._kinds:
            self._stands_in[path], recipe = self._kinds[kind]
            self._passed_over()
            return recipe(given)
        result = forward(*args, **kwargs)
        if found := _recipe(given, result):
            self._kinds[kind] = path, found
        return result

    def counted(self, trace: Trace) -> Trace:
        gone, more = self._stands_in, Counter(self._stands_in.values())
        return replace(
            trace,
            modules=tuple(
                replace(m, repeats=1 + more[m.path]) for m in trace.modules if not inside(m.path, gone)
            ),
            parameters=tuple(weight for weight in trace.parameters if not inside(weight.name, gone)),
            buffers=tuple(weight for weight in trace.buffers if not inside(weight.name, gone)),
        )


def _is_stack(module: nn.Module) -> bool:
    """A list of distinct blocks, each of which has layers with weights."""
    if not isinstance(module, nn.ModuleList) or not _FEWEST <= len(module) == len(list(module.children())):
        return False
    return all(any("." in name for name, _ in block.named_parameters()) for block in module)


def _structure(block: nn.Module) -> Hashable:
    """Its layers, their weights and their settings. A rate, such as that of stochastic depth, is only on or off."""
    parts: list[Hashable] = [(name, _outline(weight)) for name, weight in block.named_parameters()]
    for module in block.modules():
        settings = ((k, v) for k, v in vars(module).items() if not _NUMBERS_A_BLOCK.search(k))
        parts += [type(module), *((name, _outline(value)) for name, value in settings)]
    return tuple(parts)


def _outline(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.requires_grad
    if isinstance(value, tuple):
        return tuple(map(_outline, value))
    if isinstance(value, int | str | float):
        return bool(value) if isinstance(value, float) else value
    return type(value).__name__


def _recipe(given: list[Any], result: Any) -> _Recipe | None:
    """Each tensor of the result is taken from the argument that it is, or else from the first that is like it."""
    leaves, layout = tree_flatten(result)
    sources: dict[int, int] = {}
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            same = [index for index, value in enumerate(given) if value is leaf]
            like = [
                i for i, v in enumerate(given) if _outline(v) == _outline(leaf) and i not in sources.values()
            ]
            if not same + like:
                return None
            sources[place] = (same + like)[0]
        elif leaf is not None:
            return None
    places = [sources.get(place) for place in range(len(leaves))]
    return lambda values: tree_unflatten([None if at is None else values[at] for at in places], layout)
