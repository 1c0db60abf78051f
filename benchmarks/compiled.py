"""The compiled step over the eager one: predicted against the published pairs of calibration/runs/compile.csv.

Run `python -m benchmarks.compiled` from the repository's root. No constant is fitted to these pairs. Capturing
the models takes a few minutes; give a folder to keep their traces in.
"""

from __future__ import annotations

import csv
import re
import sys
from functools import cache
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

from emulator.common.files import data_folder
from emulator.costs.constants import default_constants
from emulator.frameworks import CURRENT_TORCH
from emulator.models.builtin import load_builtin
from emulator.models.decoders.build import decoder_trace
from emulator.models.decoders.names import find_decoder
from emulator.models.decoders.spec import Implementation
from emulator.scenario.build import build_job
from emulator.scenario.defaults import complete
from emulator.scenario.fields import Scenario
from emulator.strategies.simulate import simulate
from emulator.trace.file import read_trace, write_trace
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Trace
from emulator.transforms.precision import with_precision
from emulator.transforms.recipe import Recipe, prepared

T5_LARGE = {"d_model": 1024, "d_ff": 4096, "num_layers": 24, "num_heads": 16}
VIT_GIANT = {
    "hidden_size": 1408,
    "intermediate_size": 6144,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
}
SUITE: dict[str, tuple[str, str, dict[str, Any]]] = {
    "timm_vision_transformer_large": ("vit", "3x224x224", {**VIT_GIANT, "patch_size": 14}),
    "hf_GPT2_large": ("gpt2", "seq:512", {"n_embd": 1280, "n_layer": 36, "n_head": 20}),
    "hf_T5_large": ("t5", "seq:512", {**T5_LARGE, "decoder_start_token_id": 0}),
    "hf_T5": ("t5", "seq:1024", {"decoder_start_token_id": 0}),
    "AlbertForMaskedLM": ("albert", "seq:512", {}),
    "XLNetLMHeadModel": ("xlnet", "seq:512", {}),
    "DebertaV2ForQuestionAnswering": (
        "deberta-v2",
        "seq:512",
        {"architectures": ["DebertaV2ForQuestionAnswering"]},
    ),
    "DebertaV2ForMaskedLM": ("deberta-v2", "seq:512", {}),
    "PegasusForConditionalGeneration": ("pegasus", "seq:128", {}),
    "TrOCRForCausalLM": ("trocr", "seq:256", {}),
    "MBartForConditionalGeneration": ("mbart", "seq:1024", {}),
}
"""The dashboard's models that transformers can build. The table gives no sizes: these are the suites' defaults as
we recall them, unchecked. So is the step of SGD. None had fused attention then."""
GPT2 = {"layers": 12, "hidden": 768, "heads": 12, "kv_heads": 12, "head_dim": 64, "ffn": 3072, "vocab": 50257}
LLAMA = {
    "layers": 28,
    "hidden": 3072,
    "heads": 24,
    "kv_heads": 8,
    "head_dim": 128,
    "ffn": 8192,
    "vocab": 128256,
}


@cache
def suite_trace(name: str, folder: Path | None) -> Trace:
    if folder and (path := folder / f"{name}.json.gz").exists():
        return read_trace(path)
    from emulator.capture.meta.capture import capture_subject
    from emulator.capture.meta.specs import load_subject

    kind, shape, options = SUITE[name]
    subject = load_subject(f"transformers:{kind}", {"attn_implementation": "eager", **options})
    trace = capture_subject(subject, parse_input(shape), 2)
    if folder:
        write_trace(trace, path)
    return trace


def job_of(row: dict[str, str], folder: Path | None) -> tuple[Trace, str, Recipe] | None:
    """The trace, its optimizer and its eager recipe, or None for a model that we cannot express."""
    name = row["model"]
    if name in SUITE:
        return suite_trace(name, folder), "sgd", Recipe()
    if name == "gpt2":  # the author's own code, which is nearest to torchtitan's
        decoder = find_decoder("gpt", GPT2 | {"tied": False})
        return (
            decoder_trace(decoder, Implementation(length=1024, framework="torchtitan")),
            "fused-adam",
            Recipe(),
        )
    if name == "meta-llama/Llama-3.2-3B":
        decoder = find_decoder("llama", LLAMA | {"tied": True})
        implementation = Implementation(length=4096, framework="torchtitan", fused_loss=True)
        return decoder_trace(decoder, implementation), "fused-adam", Recipe("torchtitan")
    return (load_builtin(name), "adam", Recipe()) if name in ("resnet50", "densenet121") else None


def step_ms(row: dict[str, str], trace: Trace, optimizer: str, recipe: Recipe) -> float:
    trace = prepared(with_precision(trace, row["precision"]), recipe)
    given = {"gpu": row["gpu"], "batch_per_gpu": int(row["batch_per_gpu"]), "input": row["input"] or None}
    scenario = Scenario(**given, trace=trace, gpus=1, strategy="ddp", optimizer=optimizer, input_on="device")
    job = build_job(complete(scenario), default_constants())
    return simulate(job).step_seconds * 1e3


def main(folder: Path | None) -> None:
    with open(data_folder("calibration") / "runs" / "compile.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    errors: dict[str, list[float]] = {"sizes stated": [], "sizes recalled": []}
    print(f"{'':50}{'eager ms':>18}{'compiled / eager':>20}\n{'':50}{'measured     ours' * 2:>38}")
    for row in rows:
        if (job := job_of(row, folder)) is None:
            continue
        trace, optimizer, recipe = job
        mode = "yes" if row["mode"] == "default" else "cuda-graphs"
        eager = step_ms(row, trace, optimizer, recipe)
        stated = re.match(r"(\d+)\.(\d+)", row["torch_version"])
        torch = (int(stated[1]), int(stated[2])) if stated else CURRENT_TORCH
        ours = step_ms(row, trace, optimizer, Recipe(recipe.framework, torch, compile=mode)) / eager
        measured = float(row["compiled_step_ms"]) / float(row["eager_step_ms"])
        errors["sizes stated" if row["input"] else "sizes recalled"].append(abs(ours - measured))
        times = f"{float(row['eager_step_ms']):9.0f}{eager:9.0f}{measured:11.2f}{ours:9.2f}"
        print(f"{row['model']:36}{mode:14}{times}", flush=True)
    for name, found in (*errors.items(), ("all", [*chain(*errors.values())])):
        print(f"{name}: {len(found)} of {len(rows)} pairs, median error {median(found) * 100:.1f} points")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
