"""What each optimizer does per step, counted from the kernels in torch.optim's default (foreach) paths."""

from __future__ import annotations

from functools import lru_cache

from msgspec import Struct

from emulator.costs import single
from emulator.costs.constants import Group
from emulator.costs.roofline import estimate
from emulator.costs.software import CURRENT
from emulator.hardware.gpus import Gpu
from emulator.trace.schema import DTYPE_BYTES, Dtype, Tensor

PASSES = {
    "_foreach_norm": 1,
    **dict.fromkeys(("_foreach_mul_", "_foreach_div_", "_foreach_sqrt", "_foreach_add_.Scalar"), 2),
    **dict.fromkeys(("_foreach_add_.List", "_foreach_lerp_", "_foreach_addcmul_"), 3),
    "_foreach_addcdiv_": 4,
    "_amp_foreach_non_finite_check_and_unscale_": 2,
    "_fused_adamw_": 7,
    "optimizer_update_8bit_blockwise": 4,
}
"""For each operator over all weights: how many times their bytes it reads and writes."""
_MANY_WEIGHTS = 2**30


class OptimizerCost(Struct, frozen=True):
    passes: tuple[str, ...]
    state: int
    """Bytes kept, per byte of parameters."""
    scratch: int = 0
    """Bytes held only during the step, per byte of parameters."""
    state_dtype: Dtype | None = None
    """Where it is not the parameters' own."""

    @property
    def operators(self) -> int:
        return len(self.passes)

    @property
    def traffic(self) -> int:
        """Bytes read and written, per byte of parameters."""
        return sum(PASSES[name] for name in self.passes)

    @property
    def fused_traffic(self) -> int:
        """Bytes moved per byte of parameters in one pass, as on a CPU."""
        return 3 + 2 * self.state


_ADAM_W = ("mul_", "lerp_", "mul_", "addcmul_", "sqrt", "div_", "add_.Scalar", "addcdiv_")
OPTIMIZERS = {
    "sgd": OptimizerCost(("_foreach_mul_", "_foreach_add_.List", "_foreach_add_.List"), state=1),
    # In _multi_tensor_adam, the square root is the scratch.
    "adam": OptimizerCost(tuple(f"_foreach_{name}" for name in _ADAM_W), state=2, scratch=1),
    "fused-adam": OptimizerCost(("_fused_adamw_",), state=2),
    # bitsandbytes keeps each moment in a byte.
    "adam-8bit": OptimizerCost(("optimizer_update_8bit_blockwise",), state=2, state_dtype="int8"),
    # It is fused in two stages, with norms of the gradients, weights and updates between them.
    "lamb": OptimizerCost(("_fused_adamw_", *["_foreach_norm"] * 3, "_foreach_add_.List"), state=2),
    # Its momentum and its update; costs/muon.py has the rest.
    "muon": OptimizerCost(
        ("_foreach_lerp_", "_foreach_lerp_", "_foreach_mul_", "_foreach_add_.List"), state=1
    ),
    "none": OptimizerCost((), state=0),
}


def optimizer_pass(name: str, weights: int, dtype: Dtype) -> single.Call:
    return single.call(
        name, "elementwise", [Tensor((weights,), dtype)], [], elements=float(PASSES[name] * weights)
    )


def passes_of(optimizer: str, scaler: bool, clips: bool) -> tuple[str, ...]:
    """A GradScaler unscales the gradients first. Clipping takes their norm, and then scales them."""
    unscaling = ("_amp_foreach_non_finite_check_and_unscale_",) if scaler else ()
    clipping = ("_foreach_norm", "_foreach_mul_") if clips else ()
    return unscaling + clipping + OPTIMIZERS[optimizer].passes


@lru_cache(maxsize=256)
def seconds_per_byte(passes: tuple[str, ...], dtype: Dtype, gpu: Gpu, c: Group) -> float:
    """Device time, per byte of the weights that are stepped."""
    kernels = single.kernels_of([optimizer_pass(name, _MANY_WEIGHTS, dtype) for name in passes])
    return float(estimate(kernels, gpu, None, CURRENT, c)[0].sum()) / (_MANY_WEIGHTS * DTYPE_BYTES[dtype])
