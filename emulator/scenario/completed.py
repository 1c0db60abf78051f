"""A scenario with every default filled in, and with all that it names looked up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from emulator.scenario.fields import FIELDS, Scenario
from emulator.scenario.nodes import node_sizes
from emulator.scenario.sources import Sources
from emulator.strategies.job import Strategy
from emulator.strategies.registry import strategy_kind
from emulator.trace.schema import InputOn, Layout, Optimizer, Precision, Sync, ZeroGrad

if TYPE_CHECKING:
    from emulator.transforms.recipe import Compile, Recompute, Tuning

DEGREES = ("tp", "pp", "cp", "ep")


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class Completed(Scenario):
    """`defaults.complete` makes it. A field that is not listed here is None only where it does not apply."""

    sources: Sources
    warnings: tuple[str, ...]
    """What had to be assumed to complete it."""

    gpu: str
    gpus: int
    nodes: int
    backend: str
    slow_gpu: float
    strategy: str
    framework: str
    torch_version: str
    batch_per_gpu: int
    global_batch: int
    accumulation: int
    tp: int
    pp: int
    cp: int
    ep: int
    precision: Precision
    layout: Layout
    compile: Compile
    tuning: Tuning
    recompute: Recompute
    offload: str
    optimizer: Optimizer
    input_on: InputOn
    sync: Sync
    zero_grad: ZeroGrad
    clip: bool
    cudnn_benchmark: bool
    cudnn_v8: bool
    drop_last: bool

    @property
    def is_language(self) -> bool:
        return self.sources.model.is_language

    @property
    def sequences(self) -> int:
        """The sequences in one sample."""
        return 2 if self.objective == "dpo" else 1

    @property
    def node_sizes(self) -> tuple[int, ...]:
        return node_sizes(self)

    @property
    def strategy_class(self) -> type[Strategy]:
        """An engine has classes of its own. DeepSpeed's take any model, and Megatron's only a language model."""
        has_engine = self.is_language or self.framework_spec.engine == "zero"
        return strategy_kind(self.strategy, self.framework if has_engine else None)

    def shown(self) -> dict[str, Any]:
        """Gives the fields as an answer lists them: objects by their names, and degrees only where they apply."""
        values = {name: _named(value) for name, value in self.given().items()}
        blank = () if self.is_language or self.is_split else DEGREES
        return dict.fromkeys(FIELDS) | values | dict.fromkeys(blank)


def _named(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_named, value))
    is_plain = isinstance(value, str | int | float)
    return value if is_plain else str(getattr(value, "name", type(value).__name__))
