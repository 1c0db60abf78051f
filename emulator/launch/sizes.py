"""The sizes that tools state in other terms than a scenario does, and the products that tie them together."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from emulator.models.decoders.names import find_decoder, named_config
from emulator.parallel.stages import stage_layers
from emulator.scenario.fields import FIELDS

_PRODUCTS = [
    law.replace("=", "").replace("*", "").split()
    for law in (
        "gpus = nodes * gpus_per_node",
        "gpus = replicas * tp * pp * cp",
        "replicas = shards * copies",
        "local_batch = batch_per_gpu * pipeline_batches",
        "accumulation = rounds * pipeline_batches",
        "global_batch = batch_per_gpu * accumulation * replicas",
        "micro_tokens = batch_per_gpu * seq_len",
        "step_tokens = global_batch * seq_len",
        "samples = steps * global_batch",
        "stages = pp * virtual_stages",
        "layers = stages * layers_per_stage",
        "slots = stages * slots_per_stage",  # the embedding and the head each take a slot too
    )
]
_SIZES = {name for law in _PRODUCTS for name in law}
WORDS = {"stage_layout", "devices", "offloads_activations"}
QUANTITIES = _SIZES - FIELDS.keys() | WORDS | {"bucket_elements", "auto_bucket"}
"""Rows may name these beside the fields. All are counts, but for the `WORDS`."""
_ELEMENTS_PER_MIB = 2**19
_MOST_STAGES = 8192


def solved(given: Mapping[str, Any]) -> dict[str, Any]:
    """Adds whatever follows from `given`. A quotient is rounded up."""
    known: dict[str, Any] = {"tp": 1, "pp": 1, "cp": 1, **given}
    if "devices" in known:
        known.setdefault("gpus_per_node", len(re.findall(r"[\w-]+", known["devices"])))
    if "stage_layout" in known:
        known["stages"] = _stage_count(known["stage_layout"])
    if named_config(model := known.get("model", "")) and (decoder := find_decoder(model, {})):
        shape = {"layers": decoder.layers, "hidden": decoder.hidden, "experts": decoder.experts}
        known = {name: size for name, size in shape.items() if size} | known
    if "auto_bucket" in known and "hidden" in known:  # as transformers fills in DeepSpeed's "auto"
        known["bucket_elements"] = known["hidden"] ** 2
    if "bucket_elements" in known:
        known.setdefault("bucket_mb", known["bucket_elements"] / _ELEMENTS_PER_MIB)
    if "layers" in known:
        known["slots"] = known["layers"] + 2
    size = 0
    while size < len(known):
        size = len(known)
        for law in _PRODUCTS:
            missing = [name for name in law if name not in known]
            if len(missing) == 1 and all(isinstance(known.get(name, 1), int) for name in law):
                rest = math.prod(known.get(name, 1) for name in law[1:])
                known[missing[0]] = rest if missing[0] == law[0] else -(-known[law[0]] // rest)
    return known


def with_quantities(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the quantities to a completed scenario's fields. `shards` GPUs share each of the model's `copies`."""
    known = dict(fields, pipeline_batches=fields["accumulation"] if fields["pp"] > 1 else 1)
    replicas = fields["gpus"] // (fields["tp"] * fields["pp"] * fields["cp"])
    nodes = max(1, fields["nodes"] // fields["pp"]) if fields.get("sharding") == "hybrid" else 1
    known["copies"] = replicas if fields["strategy"] == "ddp" else min(nodes, replicas)
    mtp = fields.get("mtp", 0)
    counts = stage_layers(fields["layers"], fields["pp"] * fields.get("virtual_stages", 1), "megatron", mtp)
    if len(set(counts)) > 1:
        known["stage_layout"] = f"E{'|'.join('t' * count for count in counts)}{'m' * mtp}L"
    if "bucket_mb" in fields:
        known["bucket_elements"] = round(fields["bucket_mb"] * _ELEMENTS_PER_MIB)
    return solved(known) | {"offloads_activations": "activations" in fields["offload"]}


def _stage_count(layout: str) -> int:
    """Megatron's layouts have bars between stages, and repeat a group by writing (tt|)*3."""
    repeats = re.findall(r"\(([^()]*)\)\*(\d{1,4})", layout)
    more = sum(group.count("|") * (int(times) - 1) for group, times in repeats)
    return min(layout.count("|") + more + 1, _MOST_STAGES)
