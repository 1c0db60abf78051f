"""What a scenario's `model` names, and all that the other fields' defaults need to know of it.

Written decoders and captures are slow to load, so they are imported only for a model that needs them.
"""

from __future__ import annotations

import os
from functools import lru_cache
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from emulator.capture.request import Request, request_for
from emulator.common.errors import InputError, blaming, nearest, unknown_name
from emulator.common.files import note_input
from emulator.common.text import fold
from emulator.frameworks.record import transformers_release
from emulator.models.builtin import Traits, builtin_names, builtin_traits, is_builtin, load_builtin
from emulator.models.configs import Config, hub_config, local_config
from emulator.models.decoders.spec import Decoder
from emulator.models.quantized import Stored, stored_as
from emulator.scenario.fields import SHAPE_FIELDS, Scenario, flag
from emulator.trace.inputs import parse_input
from emulator.trace.repeats import unrolled
from emulator.trace.schema import FORMAT, VERSION, Dtype, Family, Trace

DEFAULT_MODEL = "resnet18"


class Model(Struct, frozen=True):
    """It has a `trace` or a `decoder`. If the scenario gives a trace file instead of a model, it has neither."""

    trace: Trace | None = None
    """The step of a model that is stored or captured."""
    decoder: Decoder | None = None
    """A model that is written, whose step depends on the rest of the scenario."""
    request: Request | None = None
    """How the model was captured. One that has a config is captured again in other types."""
    traits: Traits = Traits()
    stored: Stored | None = None
    """How its checkpoint is quantised, if it is."""

    @property
    def is_language(self) -> bool:
        return bool(self.traits.shape)

    @property
    def has_config(self) -> bool:
        return self.request is not None and self.request.has_config

    @property
    def parameters(self) -> int:
        if self.decoder:
            from emulator.models.decoders.counts import parameters

            return parameters(self.decoder)
        return self.trace.parameter_count if self.trace else 0

    @property
    def description(self) -> Trace:
        """The scenario's defaults come from this trace. A language model's is empty until `stages_of` fills it."""
        if decoder := self.decoder:
            from emulator.models.decoders.names import usual_length

            batch = decoder.habits.batch if decoder.habits else None
            return _described(decoder.name, f"seq:{usual_length(decoder)}", decoder.warnings, batch)
        assert self.trace
        trace = self.trace
        return _described(trace.name, trace.input, trace.warnings, None) if self.is_language else trace

    @property
    def listed(self) -> Trace:
        """Gives the whole step with every block listed, as a profile of the model would have it."""
        if self.decoder:
            from emulator.models.decoders.names import whole_trace

            return whole_trace(self.decoder)
        assert self.trace
        if self.request:
            return _capture(replace(self.request, scales=True, repeats=False))[0]
        return unrolled(self.trace)

    def captured_in(self, dtype: Dtype, autocast: Dtype | None, masks: bool) -> Trace:
        assert self.request
        padding = masks and self.has_config
        return _capture(replace(self.request, dtype=dtype, autocast=autocast, padding=padding, scales=True))[
            0
        ]


@lru_cache(maxsize=256)
def _described(name: str, sample: str, warnings: tuple[str, ...], own_batch: int | None) -> Trace:
    """Gives a language model's empty trace. It is in bf16-mixed, unless the name has its own batch and habits."""
    blank = Trace(format=FORMAT, version=VERSION, name=name, origin="captured", family="transformer", batch=1)
    usual = {"batch": own_batch} if own_batch else {"precision": "bf16-mixed"}
    return replace(blank, input=sample, warnings=warnings, **usual)


def model_of(asked: Scenario) -> Model:
    return Model() if asked.trace else named_model(asked)


def named_model(asked: Scenario) -> Model:
    with blaming("--model"):
        return _find(asked, asked.model or DEFAULT_MODEL)


def _find(asked: Scenario, name: str) -> Model:
    """A name wins over a folder that is called the same, unless it has a slash in it."""
    library, _, rest = (part.strip() for part in name.partition(":"))
    file, _, factory = name.rpartition(":")
    if library.lower() == "torchvision" and not is_builtin(name := rest):
        return _captured(asked, Request(library="torchvision", source=name, name=name))
    if file.endswith(".py"):
        note_input(file)
        source = f"{os.path.abspath(file)}:{factory}"
        return _captured(asked, Request(library="file", source=source, name=factory))
    if is_builtin(name):
        trace = load_builtin(name)  # only a transformer has a config, and so traits
        return Model(trace, traits=builtin_traits(name)) if trace.family == "transformer" else Model(trace)
    if fold(name) in get_args(Family):
        return Model(_family(asked, fold(name)))
    from emulator.models.decoders.names import BLOCKS, find_decoder, named_config, written_decoder

    shape = {key: value for key in SHAPE_FIELDS if (value := getattr(asked, key)) is not None}
    named = named_config(name)
    if (named or fold(name) in BLOCKS) and (decoder := find_decoder(name, shape, bool(asked.media))):
        return _written(decoder)
    config = Config(name, named) if named else local_config(name) or _from_hub(name)
    if decoder := written_decoder(config, shape, bool(asked.media)):
        return _written(decoder)
    with blaming(config.where or "--model"):
        return _configured(asked, config)


def _from_hub(name: str) -> Config:
    from emulator.models.decoders.names import BLOCKS, decoder_names

    known = [*builtin_names(), *decoder_names(), *BLOCKS, *get_args(Family)]
    if os.path.isfile(name):
        fix = "Give the model's config.json, or file.py:factory; a trace goes in --trace."
        raise InputError(f"{name[:200]!r} is no model. {fix}")
    if "/" not in name:
        error = unknown_name("model", name, known)
        others = " `list models` shows all. For any other, give its config.json or file.py:factory."
        raise InputError(error.message + others * (not nearest(name, known)))
    try:
        if config := hub_config(name):
            return config
        raise InputError(f"unknown model {name[:200]!r}: there is no such file or folder. Check the path.")
    except InputError as error:
        near = nearest(name.rpartition("/")[2], known)
        raise InputError(error.message + f" Did you mean {near!r}?" * bool(near), error.where) from None


def _family(asked: Scenario, name: str) -> Trace:
    if asked.params is None:
        raise InputError(f"the family {name!r} needs a size. Add one, like --params 1.3B.")
    from emulator.models.families import family_trace

    # A family is shaped once, around the baseline's input, and rescaled from there like any trace.
    sample = asked.baseline_input or asked.input
    shape = parse_input(sample) if sample else None
    return family_trace(name, asked.params, asked.embedding_params or None, asked.modules, shape)


def _written(decoder: Decoder) -> Model:
    shape = {name: value for name in SHAPE_FIELDS if (value := getattr(decoder, name)) or name == "tied"}
    return Model(decoder=decoder, traits=Traits(shape), stored=decoder.stored)


def _configured(asked: Scenario, config: Config) -> Model:
    fused = asked.attention != "unfused"
    request = replace(request_for(config), repeats=True, scales=False, fused_attention=fused)
    request = replace(request, fused_kernels=asked.kernels == "fused", fused_loss=bool(asked.fused_loss))
    model = replace(_captured(asked, request), stored=stored_as(config.settings))
    for name in SHAPE_FIELDS:
        if getattr(asked, name) not in (None, model.traits.shape.get(name)):
            fix = "Change the config instead."
            raise InputError(f"{config.name} is captured from its config. {fix}", flag(name))
    return model


def _capture(request: Request) -> tuple[Trace, Traits]:
    from emulator.capture.cache import captured

    return captured(request)


def _captured(asked: Scenario, request: Request) -> Model:
    # Towers may run each image by itself, so that the batch changes the operators and not only their sizes.
    batch = asked.batch_per_gpu or 1 if asked.media and "x" in asked.media else None
    request = replace(request, strided_bias=transformers_release(asked.torch) < (5, 27))
    request = replace(request, input=asked.input, media=asked.media, padding=bool(asked.padding), batch=batch)
    trace, traits = _capture(request)
    return Model(trace, request=request, traits=traits)
