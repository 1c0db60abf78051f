"""How much threads that share the GIL slow one another."""

from __future__ import annotations


def gil_stretch(threads: int, held_seconds: float, free_seconds: float, handoff_seconds: float) -> float:
    """Gives the factor on each thread's host time, given one thread's totals with and without the lock.

    Threads cycle between the lock and work outside it: a closed queue, solved by mean-value analysis.
    Simulating the lock for every operator gives nearly the same answer at a hundred times the cost.
    """
    alone = held_seconds + free_seconds
    if threads == 1 or not held_seconds:
        return 1.0
    service = held_seconds + handoff_seconds
    queue = 0.0
    for running in range(1, threads + 1):
        response = service * (1 + queue)
        queue = running * response / (response + free_seconds)
    return (response + free_seconds) / alone
