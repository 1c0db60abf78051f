"""Runs a training script as `python SCRIPT` would, and stops it once it has been recorded."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from unittest.mock import patch

from emulator.capture.record.recorder import Recorder
from emulator.common.errors import InputError
from emulator.common.files import read_text
from emulator.trace.schema import Trace


class _Recorded(BaseException):
    """Not an Exception, so that the script's own handlers let it pass."""


class _StoppingRecorder(Recorder):
    def _step_ends(self) -> None:
        super()._step_ends()
        if self.done:
            raise _Recorded


def run_as_main(script: str, arguments: Sequence[str]) -> None:
    folder, path = os.getcwd(), [os.path.dirname(os.path.realpath(script)), *sys.path]
    try:
        with patch.object(sys, "argv", [script, *arguments]), patch.object(sys, "path", path):
            runpy.run_path(script, run_name="__main__")
    finally:
        os.chdir(folder)


def record_script(script: str, arguments: Sequence[str], steps: int, warmup: int, batch: int | None) -> Trace:
    read_text(script)
    recorder = _StoppingRecorder(steps=steps, warmup=warmup, batch=batch)
    try:
        _run_recorded(recorder, script, arguments)
        return recorder.trace
    except InputError as error:
        raise error.at(script) from error.__cause__


def _run_recorded(recorder: Recorder, script: str, arguments: Sequence[str]) -> None:
    try:
        with suppress(_Recorded), recorder:
            run_as_main(script, arguments)
    except InputError:
        raise
    except SystemExit as stop:
        if stop.code:
            raise InputError(f"the script stopped ({stop.code}). Check that it runs by itself.") from None
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script]
        raise InputError(
            f"the script failed with {type(error).__name__}: {error}. Check that it runs by itself.",
            f"{script}, line {frames[-1].lineno}" if frames else script,
        ) from error
