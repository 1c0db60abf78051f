"""Records a few steps of a running training loop, on the CPU or on CUDA."""

from __future__ import annotations

from contextlib import ExitStack

from torch import nn
from torch.optim.optimizer import Optimizer

from emulator.capture.record.loop_watch import check_recordable
from emulator.capture.record.session import Session
from emulator.common.errors import InputError
from emulator.common.files import PathLike
from emulator.trace.file import write_trace
from emulator.trace.schema import Trace

DEFAULT_STEPS = 10
DEFAULT_WARMUP = 2
MAX_STEPS = 10_000


def record(
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    *,
    steps: int = DEFAULT_STEPS,
    warmup: int = DEFAULT_WARMUP,
    batch: int | None = None,
    name: str | None = None,
) -> Recorder:
    """Records the training steps that run inside `with record(model, optimizer) as rec:`.

    After `warmup` steps, a few are traced and `steps` more are timed; then `rec.done` is true. Each new
    batch size is recorded likewise, into the same trace. Give `batch` if there is no DataLoader and the
    input's first dimension is something else.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(
            f"the model must be an nn.Module, not {type(model).__name__}. Call record(model, optimizer)."
        )
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise InputError(f"the optimizer must be one of torch.optim's, not {type(optimizer).__name__}.")
    for field, value, most in (
        ("steps", steps, MAX_STEPS),
        ("warmup", warmup, MAX_STEPS),
        ("batch", batch, 2**40),
    ):
        if value is not None and (type(value) is not int or not 1 <= value <= most):
            raise InputError(f"{field} must be a whole number from 1 to {most:,}, not {value!r}.")
    if model is not None:
        check_recordable(model)
    return Recorder(Session(model, optimizer, steps, warmup, batch), name)


class Recorder:
    """A context manager. It may be entered again, once per step or once per batch size."""

    def __init__(self, session: Session, name: str | None) -> None:
        self._session, self._name = session, name
        self._open = ExitStack()

    def __enter__(self) -> Recorder:
        self._open = self._session.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    @property
    def done(self) -> bool:
        """Whether enough steps have run at the latest batch size."""
        return self._session.done

    @property
    def trace(self) -> Trace:
        """What has been recorded so far."""
        return self._session.trace(self._name)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        write_trace(self.trace, path, overwrite)
