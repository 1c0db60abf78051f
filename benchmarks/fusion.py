"""The bytes that compiled kernels move between matmuls and convolutions: ours against Inductor's scheduler.

Run `python -m benchmarks.fusion [MODEL...]` from the repository's root. Each model takes up to a minute.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers

from emulator.capture.meta.capture import capture
from emulator.transforms.recipe import Recipe, prepared
from tests.rewrites.inductor import inductor_bytes, our_bytes

Case = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def language_model(kind: str, attention: str, dtype: torch.dtype, **shape: Any) -> Case:
    shape |= {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "vocab_size": 512}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **shape)
    auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    tokens = torch.ones(4, 128, dtype=torch.int64)
    model = auto.from_config(config, attn_implementation=attention, dtype=dtype)
    return model, {"input_ids": tokens, "labels": tokens.clone()}


def vision_model(name: str) -> Case:
    return torchvision.models.get_model(name), {"x": torch.randn(8, 3, 96, 96)}


CASES: dict[str, Callable[[], Case]] = {
    "llama": lambda: language_model("llama", "sdpa", torch.bfloat16, intermediate_size=448),
    "gpt2": lambda: language_model("gpt2", "eager", torch.float32),
    "bert": lambda: language_model("bert", "eager", torch.float32, intermediate_size=512),
    "resnet18": lambda: vision_model("resnet18"),
    "mobilenet_v3_small": lambda: vision_model("mobilenet_v3_small"),
}


def loss_of(output: Any) -> Any:
    return output.sum() if isinstance(output, torch.Tensor) else output.loss


def main(names: list[str]) -> None:
    print(f"{'MB':20}{'eager':>9}{'ours':>9}{'Inductor':>9}{'error':>8}{'forward':>9}{'backward':>9}")
    for name in names or CASES:
        model, given = CASES[name]()
        trace = capture(model, given, loss=loss_of)
        ours = our_bytes(prepared(trace, Recipe(compile="yes")))
        theirs = inductor_bytes(model.train(), lambda compiled, given=given: loss_of(compiled(**given)))
        totals = "".join(f"{sum(each) / 1e6:9.1f}" for each in (our_bytes(trace), ours, theirs))
        passes = "".join(f"{mine / real - 1:+9.0%}" for mine, real in zip(ours, theirs, strict=True))
        print(f"{name:20}{totals}{sum(ours) / sum(theirs) - 1:+8.0%}{passes}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
