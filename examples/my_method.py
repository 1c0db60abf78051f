"""A method of your own: gpu-emulator predict --epochs 90 --method examples/my_method.py:ProgressiveResizing"""

from dataclasses import dataclass

from emulator.methods import Event, Method, State


@dataclass
class ProgressiveResizing(Method):
    """Starts on small images, and reaches the full size in four steps."""

    initial_scale: float = 0.5

    def match(self, event: Event, state: State) -> bool:
        return event is Event.AFTER_LOADER

    def apply(self, event: Event, state: State) -> None:
        side = self.initial_scale + (1 - self.initial_scale) * int(state.progress * 5) / 4
        state.input_ratio *= side**2
