"""Makes a trace from torch.profiler files. It needs neither torch nor a GPU."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from emulator.capture.profiler.assembly import build_trace
from emulator.capture.profiler.events import Recording, read_recordings
from emulator.capture.profiler.steps import ProfiledStep, Training, find_training
from emulator.capture.profiler.stream import EXPORT
from emulator.common.errors import InputError, blaming
from emulator.common.files import PathLike, unreadable
from emulator.common.progress import Progress
from emulator.trace.schema import Trace

_SUFFIXES = (".json", ".json.gz")


def import_profile(
    paths: Sequence[PathLike],
    *,
    model: Trace | None = None,
    batch: int | None = None,
    gpu: str | None = None,
    rank: int | None = None,
    progress: Progress | None = None,
) -> Trace:
    """Imports one rank's typical step from one file, one file per rank, a merged file, or a folder of files.

    `model`, `batch` (per GPU) and `gpu` supply what the files lack. `rank` is by default the lowest; the
    others only show how long it waited for them. `progress` gets the bytes read and their total.
    """
    if batch is not None and not 1 <= batch <= 2**31:
        raise InputError("must be the recorded batch size on one GPU, from 1 up.", "--batch-per-gpu")
    chosen: Training | None = None
    source, steps = "", dict[int, Sequence[ProfiledStep]]()
    for path, recording in _recordings(_files(paths), progress):
        own = recording.rank
        if own in steps:
            raise InputError(f"is a second file of rank {own}. Give one file per rank of one run.", path)
        if chosen and recording.world_size != chosen.recording.world_size:
            raise InputError(f"is from a run on another number of GPUs than {source}. Give one run.", path)
        try:
            training = find_training(recording)
        except InputError as error:
            damage = [warning for warning in recording.warnings if "cut off" not in warning]
            raise InputError(" ".join([error.message, *damage]), path) from None
        steps[own] = training.steps
        if own == (rank if rank in steps else min(steps)):
            chosen, source = training, path
    if chosen is None or rank not in (None, *steps):
        ranks = ", ".join(map(str, sorted(steps)))
        raise InputError(f"no file holds that rank. Choose from {ranks}.", "--rank")
    del steps[chosen.recording.rank]
    with blaming(source):
        return build_trace(chosen, [step for peer in steps.values() for step in peer], model, batch, gpu)


def _files(paths: Sequence[PathLike]) -> dict[str, int]:
    """Lists the files, with their sizes."""
    if not paths:
        raise InputError(f"there is nothing to import. {EXPORT}")
    files: dict[str, int] = {}
    for path in paths:
        try:
            found = [Path(path)]
            if os.path.isdir(path):
                found = sorted(file for file in Path(path).iterdir() if file.name.endswith(_SUFFIXES))
            files |= {str(file): file.stat().st_size for file in found}
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from None
        if not found:
            raise InputError(f"is a folder with no .json or .json.gz file. {EXPORT}", str(path))
    return files


def _recordings(files: dict[str, int], progress: Progress | None) -> Iterator[tuple[str, Recording]]:
    """Reads one file at a time, so that memory does not grow with the number of ranks."""
    done, total = 0, sum(files.values())

    def report(position: int) -> None:
        if progress:
            progress(done + position, total)

    for path, size in files.items():
        with blaming(path):
            yield from ((path, recording) for recording in read_recordings(path, report))
        done += size
