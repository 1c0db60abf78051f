"""Pipes, devices and `-`, which can be neither replaced nor read twice."""

from __future__ import annotations

import os
import re
import stat

PathLike = str | os.PathLike[str]
Identity = tuple[int, int]


def identity(file: PathLike | int) -> Identity | None:
    """What a regular file's names, links and descriptors have in common."""
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def descriptor(path: PathLike) -> int | None:
    """The open descriptor that a path such as /dev/stdout stands for, even if a shell has sent it to a file."""
    name = os.path.abspath(path)
    for _ in range(16):
        if match := re.fullmatch(rf"/(?:dev|proc/(?:self|{os.getpid()}))/fd/(\d{{1,9}})", name, re.ASCII):
            return int(match[1])
        if not os.path.islink(name):
            break
        name = os.path.abspath(os.path.join(os.path.dirname(name), os.readlink(name)))
    return next((each for each in (1, 2) if identity(path) and identity(path) == identity(each)), None)


def is_stream(path: PathLike) -> bool:
    return path == "-" or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path))
