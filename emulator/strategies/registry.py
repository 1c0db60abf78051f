"""Every strategy, by the name that the field `strategy` takes."""

from __future__ import annotations

from emulator.frameworks import framework_of
from emulator.strategies.data_parallel import DataParallel
from emulator.strategies.ddp import Ddp, Zero1
from emulator.strategies.deepspeed import Stage0, Stage1, Stage2, Stage3
from emulator.strategies.fsdp import Fsdp, Zero2
from emulator.strategies.job import Strategy
from emulator.strategies.megatron import DistributedOptimizer, MegatronDdp

STRATEGIES: dict[str, type[Strategy]] = {
    kind.name: kind for kind in (DataParallel, Ddp, Fsdp, Zero1, Zero2, Stage3)
}
_ENGINES: dict[str, tuple[type[Strategy], ...]] = {
    "torch": (),
    "gradient-buffer": (MegatronDdp, DistributedOptimizer),
    "zero": (Stage0, Stage1, Stage2),
}


def with_option(option: str) -> list[str]:
    """Names the strategies that have it."""
    return [name for name, kind in STRATEGIES.items() if option in kind.__struct_fields__]


def strategy_kind(name: str, framework: str | None = None) -> type[Strategy]:
    """A framework's engine has its own versions of some."""
    own = {kind.name: kind for kind in _ENGINES[framework_of(framework).engine]}
    return own.get(name) or STRATEGIES[name]
