"""What-ifs: changes to a workload before it is simulated. See docs/reference/what-ifs.md.

The names in `__all__` are what a method of your own needs. Everything else here is internal.
"""

from emulator.methods.base import Event, Method, State

__all__ = ["Event", "Method", "State"]
