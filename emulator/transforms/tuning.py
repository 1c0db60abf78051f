"""Fine-tuning with LoRA or QLoRA: how the model is loaded, what gets adapters, and what is frozen."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from emulator.common.errors import InputError
from emulator.trace.paths import outermost
from emulator.trace.repeats import regrouped
from emulator.trace.schema import Dtype, Precision, Trace, repeats_of
from emulator.transforms.autocast import with_autocast
from emulator.transforms.casts import HALVES
from emulator.transforms.editor import need_tensors
from emulator.transforms.freeze import with_frozen
from emulator.transforms.linears import Linear, inner_linears
from emulator.transforms.lora import Adapters, targeted, with_adapters
from emulator.transforms.precision import AUTOCAST, under_autocast, with_precision
from emulator.transforms.quantize import with_packed

_MAX_RANK = 2**16
_UPCASTING = ("RMSNorm", "ForCausalLM", "LMHeadModel")
_HIDDEN_UPCASTS = (
    "The trace was made in fp32, so it does not show where a 16-bit model converts its norms and logits to fp32, "
    "and memory may come out too low. Capture the model in 16 bits, or give its config.json as --model."
)
_STACKED_EXPERTS = (
    "The experts are not quantised: bitsandbytes takes only nn.Linear layers, and transformers 5 stacks them. "
    "For a library that quantises them too, use --framework torchtitan."
)
_LOADED: dict[Dtype, Precision] = {"fp64": "fp64", "fp32": "fp32", "fp16": "fp16", "bf16": "bf16"}


@dataclass(frozen=True)
class Lora:
    rank: int
    targets: tuple[str, ...]
    packed_bytes: float | None
    """Per weight of the frozen linear layers, if they are quantised."""
    to_embeddings: bool
    """Backward goes on down to the embeddings' output, though nothing there is trained."""
    upcasts: bool = True
    packs_stacks: bool = True
    """Whether stacked experts are quantised too."""
    merges: bool = True
    """Whether PEFT sees routers and experts as bare parameters, and so adds each adapter to its weight."""

    @property
    def quantized(self) -> bool:
        return self.packed_bytes is not None


@lru_cache(maxsize=64)
def with_lora(trace: Trace, lora: Lora, library: str, frozen: Dtype | None, autocast: Dtype | None) -> Trace:
    if not 1 <= lora.rank <= _MAX_RANK:
        raise InputError(f"a rank of {lora.rank} is out of range. Give 1 to {_MAX_RANK:,}.", "--lora-rank")
    if frozen and frozen not in _LOADED:
        raise InputError(f"a model cannot be loaded in {frozen}. Use bf16, fp16 or fp32.", "--precision")
    if any(".lora_" in parameter.name for parameter in trace.parameters):
        raise InputError(
            "the trace has adapters already, and trains just those. Leave this out, or use the base model."
        )
    need_tensors(trace)
    trace = _with_first_apart(trace, lora.targets)
    autocast = autocast or AUTOCAST.get(trace.precision)
    stored = trace.tensors[_linears(trace)[0].parameter.tensor].dtype
    frozen, peft = frozen or stored, library == "peft"
    # prepare_model_for_kbit_training upcasts whatever is not quantised.
    loaded: Dtype = "fp32" if lora.quantized and peft and lora.upcasts else frozen
    if loaded != stored or (lora.quantized and trace.precision in AUTOCAST):
        trace = with_precision(trace, _LOADED[loaded])
    if stored == "fp32" and loaded in HALVES and any(m.type.endswith(_UPCASTING) for m in trace.modules):
        trace = replace(trace, warnings=(*trace.warnings, _HIDDEN_UPCASTS))
    names = frozenset(parameter.name for parameter in trace.parameters)
    packed = [
        linear for linear in _linears(trace) if lora.quantized and (linear.experts == 1 or lora.packs_stacks)
    ]
    quantized = frozenset(linear.forward.id for linear in packed)
    if quantized and autocast:
        trace = with_autocast(trace, autocast, quantized)
    trace = under_autocast(trace, autocast)
    chosen = targeted([linear for linear in inner_linears(trace) if peft or not linear.routes], lora.targets)
    adapters = Adapters(lora.rank, "fp32" if peft else frozen, autocast, peft, quantized, lora.merges)
    trace = with_frozen(with_adapters(trace, chosen, adapters), names, lora.to_embeddings)
    if lora.packed_bytes:
        linears = [linear for linear in inner_linears(trace) if linear.forward.id in quantized]
        trace = with_packed(
            trace, linears, lora.packed_bytes, autocast or frozen, torchao=library == "torchao"
        )
        if not lora.packs_stacks and any(linear.experts > 1 for linear in _linears(trace)):
            trace = replace(trace, warnings=(*trace.warnings, _STACKED_EXPERTS))
    return trace


def _with_first_apart(trace: Trace, targets: tuple[str, ...]) -> Trace:
    """The first block with an adapter computes no gradient for its input, so it cannot stand for the others."""
    repeats = repeats_of(trace)
    block = outermost(targeted(_linears(trace), targets)[0].name, repeats) if repeats else None
    return regrouped(trace, {block: (1, repeats[block] - 1)}) if block else trace


def _linears(trace: Trace) -> list[Linear]:
    if not (found := [linear for linear in inner_linears(trace) if not linear.routes]):
        raise InputError(
            f"adapters go on linear layers other than the head, and {trace.name} shows none. Use `full`."
        )
    return found
