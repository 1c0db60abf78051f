"""What a baseline was measured with, and the scenario that it therefore describes."""

from __future__ import annotations

from emulator.common.errors import InputError
from emulator.scenario.completed import Completed
from emulator.scenario.defaults import complete, default_precision
from emulator.scenario.fields import BASELINE_CONDITIONS, BASELINE_SETUP, SHAPE_FIELDS, SPLIT_FIELDS, Scenario
from emulator.scenario.gpu import gpu_named, known_gpu
from emulator.scenario.parsing import is_field, parse_setup, setup_text

MODEL_FIELDS = (
    *("model", "trace", "params", "embedding_params", "modules"),
    *("media", "padding", "objective", "document_len", *SHAPE_FIELDS),
)
"""A baseline shares these with its scenario, and says nothing about other values of them."""
_SHARED = (
    *(*MODEL_FIELDS, "samples", "drop_last", "loader_ms_per_sample", "cpu_cores", "prefetch_factor"),
    *("cudnn_benchmark", "cudnn_v8", "expert_imbalance"),
)


def pin_baseline(scenario: Scenario) -> Scenario:
    """Writes out the baseline's conditions, so that it stays as measured when other fields are varied."""
    return with_conditions(scenario, complete(scenario)) if scenario.has_baseline else scenario


def with_conditions(asked: Scenario, full: Completed) -> Scenario:
    own, gpus = {name: getattr(full, name) for name in BASELINE_CONDITIONS}, asked.baseline_gpus or 1
    own["gpu"] = asked.gpu and (full.gpu if known_gpu(asked.gpu) else asked.gpu)
    own["batch"] = full.batch_per_gpu
    if full.is_language or (asked.batch_per_gpu and asked.global_batch):
        there = _on_its_own_gpus(asked)
        own |= {name: getattr(there, name) for name in ("accumulation", "framework", "kernels", "clip")}
    elif asked.global_batch:
        own["batch"] = -(-asked.global_batch // ((asked.baseline_accumulation or full.accumulation) * gpus))
    if not (asked.precision or asked.mixed_precision) and (gpu := known_gpu(asked.baseline_gpu)):
        own["precision"] = default_precision(full.sources.trace, gpu)  # each GPU has its own default
    values = {f"baseline_{name}": value for name, value in own.items()} | asked.given()
    return Scenario(**values | ({"baseline_setup": _baseline_setup(asked, full)} if gpus > 1 else {}))


def _on_its_own_gpus(asked: Scenario) -> Completed:
    """Some defaults follow from the GPUs and the split, and the baseline's are not the question's."""
    gpus, setup = asked.baseline_gpus or 1, parse_setup(asked.baseline_setup)
    split = {name: setup.get(name, getattr(asked, name)) if gpus > 1 else None for name in SPLIT_FIELDS}
    there = asked.updated(gpus=gpus, nodes=None, gpus_per_node=None, network=None, **split)
    accumulation = asked.baseline_accumulation or asked.accumulation
    if accumulation:  # which the global batch must then not decide
        there = there.updated(accumulation=accumulation, global_batch=None)
    elif asked.baseline_batch and asked.global_batch:
        there = there.updated(batch_per_gpu=asked.baseline_batch)
    try:
        return complete(there)
    except InputError as error:
        raise InputError(f"for the baseline, {error}", "--baseline-gpus") from None


def _baseline_setup(asked: Scenario, full: Completed) -> str:
    """Every field is written out, so that one that was left at its default stays there too."""
    setup = {name: getattr(asked, name) for name in BASELINE_SETUP}
    if full.strategy != "dp":
        setup["strategy"] = full.strategy
    if asked.nodes or isinstance(asked.gpus_per_node, str):
        if full.gpus == asked.baseline_gpus:
            setup["gpus_per_node"] = "+".join(map(str, full.node_sizes))
        elif full.nodes > 1:
            setup["gpus_per_node"] = full.node_sizes[0]
    return setup_text(setup | parse_setup(asked.baseline_setup))


def measured_scenario(pinned: Scenario, full: Completed) -> Completed:
    """Gives the scenario that the baseline measured. `pinned` is the question, with its conditions written out."""
    values = {name: getattr(pinned, f"baseline_{name}") for name in BASELINE_CONDITIONS}
    values |= {name: getattr(full, name) for name in _SHARED}
    if pinned.baseline_gpu and pinned.baseline_gpu != pinned.gpu:
        values["gpu"] = gpu_named(pinned.baseline_gpu, "--baseline-gpu", full.sources.calibration).name
    elif pinned.baseline_gpu or not pinned.gpu:
        values["gpu"] = full.gpu
    values["link"] = full.link if values["gpu"] == full.gpu else None
    # A strategy joins nothing on one GPU, but it can decide the types that the weights are kept in.
    mixed = full.mixed_precision and values["precision"] == full.precision
    if mixed or (full.gpus == 1 and full.is_language and values["framework"] == full.framework):
        values |= {"strategy": full.strategy, "mixed_precision": mixed}
    if str(values["offload"]).startswith("all"):
        values["strategy"] = "fsdp"
    if pinned.baseline_setup and (pinned.baseline_gpus or 1) == 1:
        fix = "Add --baseline-gpus, or leave this out."
        raise InputError(f"describes several GPUs. {fix}", "--baseline-setup")
    values |= parse_setup(pinned.baseline_setup)
    measured = Scenario(**values, batch_per_gpu=pinned.baseline_batch, gpus=pinned.baseline_gpus)
    try:
        return complete(measured, full.sources)
    except InputError as error:
        where = (error.where or "--ms").replace("--", "--baseline-", 1)
        raise InputError(error.message, where if is_field(where) else "--baseline-gpus") from None
