"""Builds a model of transformers from its config, and the batch that its head is trained on."""

from __future__ import annotations

import copy
import inspect
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from logging.handlers import BufferingHandler
from typing import Any
from unittest.mock import patch

import torch

from emulator.capture.meta.autocast import autocasting
from emulator.capture.meta.device import MetaTracer
from emulator.capture.meta.liger import with_liger
from emulator.capture.request import Request
from emulator.capture.subject import DTYPES, ModelCall, Subject, plain_call, weightless_copy
from emulator.common.errors import InputError, nearest
from emulator.models.builtin import Traits
from emulator.trace.inputs import USUAL_LENGTH, InputShape, parse_input

_SOURCE_LENGTH = (
    "The encoder is taken to read as many tokens as the decoder. For another length, add --media seq:N."
)
_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "IMAGE_CLASSIFICATION")
"""For a config that names no head, the first of these that its type has."""
_SHAPE = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "vocab": "vocab_size",
    "experts": "num_experts num_local_experts n_routed_experts",
    "top_k": "num_experts_per_tok top_k_experts",
}
"""The keys that hold each field of a shape."""
_FALLS_BACK = re.compile(r"reference PyTorch implementation because `([^`]+)`")
_TEN_SECONDS, _SAMPLES_A_LETTER = 160_000, 1_000
"""Of speech at 16 kHz."""


def transformers_subject(request: Request, settings: dict[str, Any]) -> Subject:
    import transformers

    kind, version = settings["model_type"], f"transformers {transformers.__version__}"
    if kind not in transformers.CONFIG_MAPPING:
        near = nearest(kind, list(transformers.CONFIG_MAPPING))
        raise InputError(
            f"{version} has no model type {kind!r:.60}. {f'Did you mean {near!r}? ' * bool(near)}Upgrade "
            "transformers, or build the model in a file.py:factory. Code that a config names is never run."
        )
    # What a quantised model costs is worked out from its plain form.
    settings = {
        key: value for key, value in settings.items() if key not in ("model_type", "quantization_config")
    }

    @cache
    def build(**sized: int) -> Any:
        try:
            # Some configurations look their backbone up on the Hub.
            with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), torch.device("meta"):
                config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings | sized))
                config.use_cache = config.get_text_config().use_cache = False
                text = config.get_text_config()
                if getattr(text, "pad_token_id", 0) is None and "Classification" in str(config.architectures):
                    text.pad_token_id = 0  # which finds each sample's last token, so a script has to set it
                if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
                    config.decoder_start_token_id = 0  # which a type's defaults lack
                options = {} if request.fused_attention else {"attn_implementation": "eager"}
                return _head(transformers, config)._from_config(
                    config, dtype=DTYPES[request.dtype], **options
                )
        except InputError:
            raise
        except ImportError as error:
            cause = " ".join(str(error).split()).partition(". ")[0]
            raise InputError(f"transformers lacks a package for it ({cause}). Install that.") from None
        except Exception as error:
            raise InputError(f"{version} cannot build it ({error}). Correct its settings.") from None

    model = build()
    usual = _usual_input(model)

    def sized(shape: InputShape) -> Any:
        resized = (
            model.main_input_name == "pixel_values"
            and usual.kind == "image"
            and shape.dims[-1] != usual.dims[-1]
        )
        return weightless_copy(build(image_size=shape.dims[-1]) if resized else model, None)

    batch = None if usual.kind == "image" else 8
    subject = Subject(request.name, sized, plain_call, usual, batch, traits=partial(_traits, model))
    subject = replace(subject, patched=partial(with_liger, request.fused_kernels, request.fused_loss))
    return labelled(subject, model, parse_input(request.media) if request.media else None, request.padding)


@contextmanager
def as_on_a_gpu(request: Request) -> Iterator[list[str]]:
    """Keeps transformers quiet and off its short cuts for the meta device. The list gets notes on what it said."""
    import transformers
    from transformers.integrations import sdpa_attention

    notes, said = list[str](), BufferingHandler(10_000)
    transformers.logging.warning_once.cache_clear()
    with ExitStack() as patches:
        patches.enter_context(patch.object(transformers.logging.get_logger(), "handlers", [said]))
        off = partial(torch.autocast, "cpu", enabled=False)  # which `maybe_autocast` skips on the meta device
        patches.enter_context(patch("transformers.utils.generic.nullcontext", off, create=True))
        if request.strided_bias and (making := getattr(sdpa_attention, "create_position_bias_mask", None)):
            strided = patch.object(torch.Tensor, "contiguous", lambda tensor: tensor)(making)
            patches.enter_context(patch.object(sdpa_attention, "create_position_bias_mask", strided))
        yield notes
    if slow := {name for record in said.buffer for name in _FALLS_BACK.findall(record.getMessage())}:
        notes.append(
            "The model is timed with the plain PyTorch code that transformers runs without "
            f"{' and '.join(sorted(slow))}. With those kernels, it may be several times faster, and smaller."
        )


def _traits(model: Any, sample: InputShape) -> Traits:
    plan = dict(getattr(model, "_tp_plan", None) or {})
    if not _takes_tokens(model):
        return Traits(plan=plan)
    text = model.config.get_text_config().to_dict()
    text |= {alias: text.get(key) for alias, key in model.config.get_text_config().attribute_map.items()}
    shape: dict[str, int | bool] = {"layers": 1}
    for name, keys in _SHAPE.items():
        if sizes := [text[key] for key in keys.split() if type(text.get(key)) is int and text[key]]:
            shape[name] = sizes[0]
    head = model.get_output_embeddings()
    shape["tied"] = head is not None and head.weight is model.get_input_embeddings().weight
    causal = any(getattr(module, "is_causal", False) for module in model.modules())
    window = text.get("sliding_window") or sample.size
    media = str(_usual_media(model)) if _needs_media(model) else None
    return Traits(shape, plan, media, masked_share=min(window / sample.size, 0.5 if causal else 1.0))


def _head(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            raise InputError(
                f"transformers {transformers.__version__} has no model class {name!r}. Upgrade it, correct "
                "`architectures`, or build the model in a file.py:factory."
            )
        return found
    for head in _HEADS:
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{head}_MAPPING")):
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple) else found
    return transformers.MODEL_MAPPING[type(config)]


def _arguments(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def _takes_tokens(model: Any) -> bool:
    return bool(_arguments(model) & {"input_ids", "decoder_input_ids"})


def _needs_media(model: Any) -> bool:
    """A speech or contrastive model cannot run on text alone."""
    arguments = inspect.signature(model.forward).parameters
    required = "pixel_values" in arguments and arguments["pixel_values"].default is inspect.Parameter.empty
    return required or "return_loss" in arguments or "input_ids" not in arguments


def _usual_input(model: Any) -> InputShape:
    if _takes_tokens(model):
        return InputShape("sequence", (min(_longest_sequence(model), USUAL_LENGTH),))
    if model.main_input_name == "input_values" and hasattr(model.config, "num_mel_bins"):
        return InputShape("image", (model.config.max_length, model.config.num_mel_bins))
    if model.main_input_name == "input_values":
        return InputShape("features", (_TEN_SECONDS,))
    if model.main_input_name == "pixel_values":
        return _usual_media(model)
    raise InputError(
        f"{type(model).__name__} takes neither text nor images, so its config does not say how large a sample "
        f"is. Write a file.py:factory that returns (model, {{{model.main_input_name!r}: ..., 'labels': ...}}), "
        "or keep your script's trace with `run -o`."
    )


def _usual_media(model: Any) -> InputShape:
    config = getattr(model.config, "vision_config", None) or model.config
    if hasattr(config, "max_source_positions"):  # the second convolution halves the frames
        return InputShape("image", (config.num_mel_bins, 2 * config.max_source_positions))
    side = getattr(config, "image_size", None) or 224
    frames = [config.num_frames] if getattr(config, "num_frames", None) else []
    sides = (side, side) if isinstance(side, int) else side
    return InputShape("image", (getattr(config, "num_channels", 3), *frames, *sides))


def _longest_sequence(model: Any) -> int:
    """RoBERTa's positions start after its padding token."""
    config = model.config.get_text_config()
    tables = (module for path, module in model.named_modules() if path.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    usual = getattr(config, "max_target_positions", 512)
    positions = getattr(config, "max_position_embeddings", None) or usual
    return int(positions - (0 if padding is None else padding + 1))


def labelled(subject: Subject, model: Any, media: InputShape | None = None, padding: bool = False) -> Subject:
    """With the labels that the head of this transformers model takes, so that it computes its own loss."""
    arguments, notes = _arguments(model), []
    towers = arguments & {"pixel_values", "input_features"} if _takes_tokens(model) else set()
    translates = getattr(model.config, "is_encoder_decoder", False) and "input_ids" in arguments
    if media and not (translates if media.kind == "sequence" else towers):
        fix = f"Write it like {_usual_media(model)}." if towers else "Leave this out."
        raise InputError(f"{subject.name} takes no {media} beside its --input. {fix}", "--media")
    if towers and not media:
        if _needs_media(model):
            media = _usual_media(model)
            notes.append(f"Each sample is taken to have --media {media}.")
        else:
            notes.append(
                "The samples are text alone, so the model's other towers are idle: they hold weights, and do no "
                f"work. To train on images, add one to each sample, as in --media {_usual_media(model)}."
            )
    if translates and not media and type(model).__name__.endswith("Generation"):
        notes.append(_SOURCE_LENGTH)
    return replace(
        subject,
        call=_Batch(model, media, padding),
        knows_masks=bool(media and towers),
        warnings=(*subject.warnings, *notes),
    )


@dataclass(frozen=True)
class _Batch:
    """Makes the keywords that a collator would."""

    model: Any
    media: InputShape | None
    padding: bool

    def __call__(self, batch: int, shape: InputShape) -> ModelCall:
        head, arguments = type(self.model).__name__, _arguments(self.model)
        token = 2 if getattr(self.model.config, "pad_token_id", None) == 1 else 1  # not all padding
        tokens, one_each = _filled(token, batch, shape.dims[0]), _filled(1, batch)
        given: dict[str, Any] = self._media(batch)
        text = shape.kind == "sequence"
        if not text:  # a video's frames come before its channels
            dims = (shape.dims[1], shape.dims[0], *shape.dims[2:]) if len(shape.dims) == 4 else shape.dims
            given[self.model.main_input_name] = torch.empty((batch, *dims), device="meta")
        elif "input_ids" in arguments:
            source = self.media if self.media and self.media.kind == "sequence" else shape
            given |= self._text(_filled(token, batch, source.size))
        if head.endswith("QuestionAnswering"):
            given |= {"start_positions": one_each, "end_positions": one_each}
        elif text and head.endswith(("LM", "LMHeadModel", "Generation", "TokenClassification")):
            given["labels"] = tokens
        elif head.endswith("Classification"):
            given["labels"] = one_each
        elif head.endswith("SemanticSegmentation"):
            given["labels"] = _filled(1, batch, *shape.dims[1:])
        elif head.endswith("CTC"):
            given["labels"] = _filled(1, batch, max(shape.size // _SAMPLES_A_LETTER, 1))
        elif "return_loss" in arguments:
            given["return_loss"] = True
        elif "decoder_input_ids" in arguments:
            given["decoder_input_ids"] = tokens
        return ModelCall((), given)

    def _text(self, tokens: torch.Tensor) -> dict[str, Any]:
        given, config, arguments = {"input_ids": tokens}, self.model.config, _arguments(self.model)
        if "attention_mask" in arguments and (self.padding or "return_loss" not in arguments):
            given["attention_mask"] = torch.ones_like(tokens)
            if self.padding:
                given["attention_mask"][-1, -1] = 0
        if self.media and (placeholder := getattr(config, "image_token_id", None)) is not None:
            count = self._image_tokens()
            if count + 2 > tokens.shape[1]:
                raise InputError(
                    f"an image of {self.media} takes {count:,} of a sample's {tokens.shape[1]:,} tokens, and "
                    f"leaves none for text. Use --seq-len {count + 2} or more, or a smaller image.",
                    "--media",
                )
            given["input_ids"] = tokens = tokens.clone()
            tokens[:, 0] = getattr(config, "vision_start_token_id", tokens[0, 0])
            tokens[:, 1 : 1 + count] = placeholder
            for name in arguments & {"mm_token_type_ids", "token_type_ids"}:
                given[name] = (tokens == placeholder).long()
        elif "token_type_ids" in arguments and hasattr(config, "image_token_id"):
            given["token_type_ids"] = torch.zeros_like(tokens)
        return given

    def _media(self, batch: int) -> dict[str, Any]:
        if self.media is None or self.media.kind == "sequence":
            return {}
        dims, arguments = self.media.dims, _arguments(self.model)
        name = "pixel_values" if len(dims) > 2 else "input_features"
        if name not in arguments:
            raise InputError(f"does not suit the model. Write it like {_usual_media(self.model)}.", "--media")
        vision = getattr(self.model.config, "vision_config", None)
        if vision and arguments & {"image_grid_thw", "image_position_ids"}:
            return _patches(vision, batch, dims, "image_grid_thw" in arguments)
        # These types take a list of tiles for each sample. LLaVA-NeXT's first is a thumbnail of the rest.
        kind, given = self.model.config.model_type, {}
        tiles = (1,) if kind in ("idefics2", "idefics3", "smolvlm") else ()
        if "image_sizes" in arguments and kind != "llava":
            given["image_sizes"] = torch.tensor([dims[-2:]] * batch)
        if vision and (grids := getattr(self.model.config, "image_grid_pinpoints", None)):
            from transformers.image_processing_utils import select_best_resolution

            side = vision.image_size
            tiles = (1 + math.prod(select_best_resolution(dims[-2:], grids)) // side**2,)
            dims = (dims[0], side, side)
        return given | {name: torch.empty((batch, *tiles, *dims), device="meta")}

    def _image_tokens(self) -> int:
        """The tower itself says how many tokens it makes of one image."""
        model: Any = weightless_copy(self.model, None)
        tracer = MetaTracer(model, unpadded=True)
        image = ModelCall((), self._media(1)).map(tracer.placed)
        with tracer.watching(), autocasting(None):
            features = model.base_model.get_image_features(**image.kwargs)
        features = getattr(features, "pooler_output", features)
        return int(sum(part.shape[:-1].numel() for part in features))


def _patches(vision: Any, batch: int, dims: tuple[int, ...], in_one_list: bool) -> dict[str, Any]:
    """The processors of Qwen and Gemma 4 cut an image into patches, in whole groups that make one token each."""
    group = vision.spatial_merge_size if in_one_list else vision.pooling_kernel_size
    rows, columns = (max(round(side / vision.patch_size / group), 1) * group for side in dims[-2:])
    width = dims[0] * vision.patch_size**2 * getattr(vision, "temporal_patch_size", 1)
    pixels = torch.empty((batch, rows * columns, width), device="meta")
    if in_one_list:
        return {
            "pixel_values": pixels.flatten(0, 1),
            "image_grid_thw": torch.tensor([[1, rows, columns]] * batch),
        }
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
    return {"pixel_values": pixels, "image_position_ids": places.repeat(batch, 1, 1)}


def _filled(value: int, *shape: int) -> torch.Tensor:
    return torch.full((), value, dtype=torch.int64).expand(shape)
