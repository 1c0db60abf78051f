"""The constants as a decoder meets them: its kernels and messages are larger than a CNN's, and its Python differs."""

from __future__ import annotations

from functools import lru_cache

from msgspec import structs

from emulator.costs.constants import Constants, Group
from emulator.costs.rates import tensor_family
from emulator.hardware.gpus import Gpu
from emulator.scenario.fields import Scenario
from emulator.scenario.libraries import libraries_of

_ROW_KERNELS = ("normalization", "reduction", "copy")
_LINKS = ("nvlink_efficiency", "pcie_efficiency", "network_efficiency", "nvlink_slowdown", "network_slowdown")
_PARALLEL = (*_LINKS, "node_jitter", "adapter_unit_launches")
"""These are the same for every decoder, since a search builds one machine for all that it tries."""


def decoder_constants(constants: Constants, s: Scenario, gpu: Gpu) -> Constants:
    """Unchanged for any other model."""
    if s.layers is None:
        return constants
    return structs.replace(
        constants,
        device=_changed(constants.device, **_device(constants.device, constants.language, s, gpu)),
        host=_changed(constants.host, **_host(constants.host, constants.language, s)),
        parallel=_changed(constants.parallel, **{name: constants.language[name] for name in _PARALLEL}),
    )


@lru_cache(maxsize=1024)
def _changed(group: Group, **values: float) -> Group:
    """Equal changes give the same object, which keeps the workloads' caches warm."""
    return Group(group | values)


def _host(usual: Group, own: Group, s: Scenario) -> dict[str, float]:
    if s.framework != "megatron":
        return {
            "framework_factor": own["eager_host_factor"],
            "trainer_launches": own["trainer_tensor_launches"],
        }
    core = own["core_host_factor"] if libraries_of(s).megatron_core else 1.0
    return {
        "framework_factor": own["megatron_host_factor"] * core,
        "backward_factor": usual["backward_factor"] * own["megatron_backward_share"],
    }


def _device(usual: Group, own: Group, s: Scenario, gpu: Gpu) -> dict[str, float]:
    if gpu.is_cpu:
        return {}
    family, libraries = tensor_family(gpu), libraries_of(s)
    values = {
        name: usual[name] * own["streaming_share"] for name in usual if name.endswith("streaming_efficiency")
    }
    values |= {name: own[name] for name in ("foreach_share", "tile_start_seconds", "last_wave_elements")}
    values |= {f"{kind}_bandwidth_share": own["row_kernel_share"] for kind in _ROW_KERNELS}
    early = family.startswith("cdna") and not libraries.hipblaslt
    if (sustained := "early_rocm_share" if early else f"{family}_sustained_share") in own:
        name = f"{family}_tensor_efficiency"
        values[name] = usual.get(name, usual["ampere_tensor_efficiency"]) * own[sustained]
    if s.precision == "fp8":
        values["fp8_share"] = own["fp8_share"]
    if s.attention == "flash":
        best, name = usual["attention_share"], f"{family}_flash2_share"
        flash2, share = usual.get(name, best), own["attention_share"]
        if libraries.first_flash:
            best = flash2 = flash2 * own["first_flash_share"]
        # torchtitan asked for cuDNN's kernel on Blackwell before PyTorch chose it.
        elif libraries.cudnn_attention or (family, s.framework) == ("blackwell", "torchtitan"):
            flash2 = best
        values |= {"attention_share": best * share, name: flash2 * share}
    return values
