"""What `torch_version` says about the other libraries of its day. Each is taken to be the release of that time."""

from __future__ import annotations

from typing import NamedTuple

from emulator.scenario.fields import Scenario
from emulator.scenario.versions import CURRENT, at_least


class Libraries(NamedTuple):
    first_flash: bool
    """FlashAttention-2 came out in July 2023."""
    cudnn_attention: bool
    """scaled_dot_product_attention prefers cuDNN's kernel on Hopper and Blackwell (sdp_utils.cpp)."""
    hipblaslt: bool
    """AMD's tuned matmuls."""
    stops_early: bool
    """Recomputation ends at the last saved tensor. Reentrant checkpoints do not, which Megatron's are, and those of
    transformers 4 were. torchtitan turned it off in 2025."""
    transformers: tuple[int, int]
    """The release of transformers, as far as written models tell releases apart."""
    waits_for_gathers: bool
    """Trainer's FSDP1 hid no gather: its checkpoints lay outside the units, and each attention made the host wait."""
    adapter_units: bool
    """PEFT's fsdp_auto_wrap_policy makes a unit of each adapter matrix."""
    packs_stacks: bool
    """QLoRA quantises the experts too. Transformers 5 stacks them, and bitsandbytes takes only nn.Linear layers."""
    reduces_in_fp32: bool
    """torchtitan does. FSDP1's mixed precision, which came before it, reduced in the type that it gathered."""
    megatron_core: bool
    """With Transformer Engine. Before it, each tensor rank sent its slice, and the next stage gathered them."""
    records_streams: bool
    """ProcessGroupNCCL called record_stream on its tensors. Overlapped collectives have buffers of their own."""
    wraps_ends: bool
    """torchtune, and then torchtitan, made units of the embedding and of the head."""
    deep_ep: bool
    """A token goes once to each node or rank that holds any of its experts, and not once for each expert."""


def libraries_of(s: Scenario) -> Libraries:
    def since(minor: int) -> bool:
        return at_least(s.torch_version or CURRENT, 2, minor)

    framework = s.framework or "transformers"
    transformers4 = framework == "transformers" and not since(10)
    return Libraries(
        first_flash=not since(1),
        cudnn_attention=since(9),
        hipblaslt=since(3),
        stops_early={"transformers": since(10), "torchtitan": not since(9)}.get(framework, False),
        transformers=(5, 27) if since(13) else (5, 17) if since(10) else (4, 57) if since(5) else (4, 45),
        waits_for_gathers=transformers4,
        adapter_units=transformers4 and s.tuning != "full",
        reduces_in_fp32=framework == "megatron" or (framework == "torchtitan" and since(4)),
        packs_stacks=transformers4 or framework != "transformers",
        megatron_core=since(1),
        records_streams=not since(8) and not s.tp_overlap,
        wraps_ends=framework == "torchtitan" and since(5),
        deep_ep=framework != "transformers" and since(7),
    )
