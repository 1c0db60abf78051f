"""The built-in methods. Where MosaicML Composer has the same one, parameters keep its names and defaults."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from emulator.common.errors import InputError
from emulator.methods.base import Event, Method, State
from emulator.trace.inputs import parse_input
from emulator.trace.layers import matching_layers
from emulator.trace.schema import Trace
from emulator.transforms.blur import with_blur
from emulator.transforms.extra_passes import with_perturbation, with_selection
from emulator.transforms.freeze import with_frozen
from emulator.transforms.fusion import with_fusion
from emulator.transforms.resize import with_image_size


class _Builtin(Method):
    event: ClassVar[Event]
    ranges: ClassVar[dict[str, tuple[float, float]]] = {}

    def __post_init__(self) -> None:
        for name, (low, high) in self.ranges.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise InputError(f"{name}={value:g} is out of range. Give a figure from {low:g} to {high:g}.")

    def match(self, event: Event, state: State) -> bool:
        return event is self.event


def _image_sides(trace: Trace) -> tuple[int, ...]:
    if trace.input is None:
        raise InputError("needs the size of the images, which this trace does not say. Use `trace record`.")
    if len(dims := parse_input(trace.input).dims) != 3:
        raise InputError(f"works on images, and {trace.name} takes {trace.input}. Leave it out.")
    return dims[1:]


@dataclass(frozen=True)
class ColOut(_Builtin):
    """Drops a share of each image's rows and columns."""

    p_row: float = 0.15
    p_col: float = 0.15
    batch: bool = True
    event = Event.AFTER_LOADER
    ranges: ClassVar = {"p_row": (0, 0.99), "p_col": (0, 0.99)}

    def apply(self, event: Event, state: State) -> None:
        height, width = _image_sides(state.trace)
        sides = max(1, int((1 - self.p_row) * height)), max(1, int((1 - self.p_col) * width))
        if sides != (height, width):
            state.trace = with_image_size(state.trace, *sides, self.batch)
        if state.trace.family == "transformer":
            state.warnings.append("ColOut changes the image's size, which most vision transformers refuse.")


@dataclass(frozen=True)
class BlurPool(_Builtin):
    """Blurs before strided convolutions and inside max pooling."""

    replace_convs: bool = True
    replace_maxpools: bool = True
    blur_first: bool = True
    min_channels: int = 16
    event = Event.FIT_START

    def apply(self, event: Event, state: State) -> None:
        replaced = self.replace_convs, self.replace_maxpools
        state.trace = with_blur(state.trace, *replaced, self.blur_first, self.min_channels)


@dataclass(frozen=True)
class LayerFreezing(_Builtin):
    """Freezes more and more of the first layers as training goes on."""

    freeze_start: float = 0.5
    freeze_level: float = 1.0
    event = Event.EPOCH_START
    ranges: ClassVar = {"freeze_start": (0, 0.999), "freeze_level": (0, 1)}

    def apply(self, event: Event, state: State) -> None:
        owners = {own.name: own.name.rpartition(".")[0] or own.name for own in state.trace.parameters}
        layers = list(dict.fromkeys(owners.values()))
        share = self.freeze_level * max(0.0, state.progress - self.freeze_start) / (1 - self.freeze_start)
        frozen = set(layers[: int(share * len(layers))])
        state.trace = with_frozen(state.trace, frozenset(name for name in owners if owners[name] in frozen))


@dataclass(frozen=True)
class RandAugment(_Builtin):
    """Applies `depth` random operations to each image, in the loader."""

    depth: int = 2
    severity: int = 9
    ms_per_op: float = 0.4
    """This is on 224x224 pixels, and in proportion on others. docs/maintainers/benchmarks.md has its source."""
    event = Event.EPOCH_START  # it runs in the loader, so before anything shrinks the images
    ranges: ClassVar = {"depth": (0, 100), "severity": (0, 30), "ms_per_op": (0, 1e4)}

    def apply(self, event: Event, state: State) -> None:
        height, width = _image_sides(state.trace)
        area = height * width * state.input_ratio / 224**2
        state.loader_seconds += self.depth * self.ms_per_op / 1e3 * area


@dataclass(frozen=True)
class SelectiveBackprop(_Builtin):
    """Scores the batch without gradients, then trains on the share with the highest loss."""

    start: float = 0.5
    end: float = 0.9
    keep: float = 0.5
    scale_factor: float = 1.0
    event = Event.AFTER_LOADER
    ranges: ClassVar = {"start": (0, 1), "end": (0, 1), "keep": (0.01, 1), "scale_factor": (0.01, 1)}

    def match(self, event: Event, state: State) -> bool:
        return event is self.event and self.start <= state.progress < self.end and self.keep < 1

    def apply(self, event: Event, state: State) -> None:
        if self.scale_factor != 1:
            _image_sides(state.trace)
        state.trace = with_selection(state.trace, self.keep, self.scale_factor**2)
        if "weights" in state.wrapping.shards and state.gpus > 1:
            state.warnings.append("FSDP's gathers for selective backprop's scoring pass are not counted.")


@dataclass(frozen=True)
class Sam(_Builtin):
    """Sharpness-aware minimisation: a second forward and backward, at perturbed weights."""

    event = Event.AFTER_BACKWARD

    def apply(self, event: Event, state: State) -> None:
        shards = state.gpus if "gradients" in state.wrapping.shards else 1
        state.trace, state.passes = with_perturbation(state.trace, shards), 2 * state.passes


@dataclass(frozen=True)
class Checkpointing(_Builtin):
    """Recomputes activations in backward: in every n-th of `layers`, by default the repeated blocks."""

    layers: str = ""
    every: int = 1
    event = Event.FIT_START
    ranges: ClassVar = {"every": (1, 10**6)}

    def apply(self, event: Event, state: State) -> None:
        layers = matching_layers(state.trace, self.layers) if self.layers else state.wrapping.blocks
        if not layers:
            fix = "Name the layers, as in checkpointing:layers=GLOB."
            raise InputError(f"{state.trace.name} has no repeated blocks. {fix}")
        state.wrapping.recomputed |= frozenset(layers[:: self.every])


@dataclass(frozen=True)
class CompressGradients(_Builtin):
    """Sends gradients in 16 bits, as DDP's fp16_compress_hook and FSDP's reduce_dtype do."""

    event = Event.AFTER_BACKWARD

    def apply(self, event: Event, state: State) -> None:
        types = {state.trace.tensors[weight.tensor].dtype for weight in state.trace.parameters}
        state.compress_gradients |= bool(types & {"fp32", "fp64"})


@dataclass(frozen=True)
class Fuse(_Builtin):
    """Fuses element-wise operators into the kernels that make their inputs."""

    layers: str = "*"
    event = Event.BEFORE_FORWARD

    def apply(self, event: Event, state: State) -> None:
        layers = matching_layers(state.trace, self.layers, root=True)
        state.trace = with_fusion(state.trace, frozenset((layer, True) for layer in layers))[0]


METHODS: dict[str, type[Method]] = {
    "colout": ColOut,
    "blurpool": BlurPool,
    "layer-freezing": LayerFreezing,
    "randaugment": RandAugment,
    "selective-backprop": SelectiveBackprop,
    "sam": Sam,
    "checkpointing": Checkpointing,
    "compress-gradients": CompressGradients,
    "fuse": Fuse,
}
