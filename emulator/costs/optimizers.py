"""What each optimizer does per step, counted from the kernels in torch.optim's default (foreach) paths."""

from __future__ import annotations

from dataclasses import dataclass

from emulator.trace.schema import Dtype


@dataclass(frozen=True)
class OptimizerCost:
    operators: int
    """Operators applied to every parameter tensor."""
    traffic: int
    """Bytes read and written, per byte of parameters."""
    state: int
    """Bytes kept, per byte of parameters."""
    scratch: int = 0
    """Bytes held only during the step, per byte of parameters."""
    state_dtype: Dtype | None = None
    """Where it is not the parameters' own."""

    @property
    def fused_traffic(self) -> int:
        """As `traffic`, in one pass, as on a CPU: it reads gradients, and reads and writes the rest."""
        return 3 + 2 * self.state


OPTIMIZERS = {
    # _multi_tensor_sgd: mul_ and add_ on the momentum, add_ on the weights.
    "sgd": OptimizerCost(operators=3, traffic=8, state=1),
    # _multi_tensor_adam: lerp_, mul_, addcmul_, sqrt (the scratch), div_, add_, addcdiv_.
    "adam": OptimizerCost(operators=7, traffic=18, state=2, scratch=1),
    # One kernel reads weights, gradients and both moments, and writes all but the gradients.
    "fused-adam": OptimizerCost(operators=1, traffic=7, state=2),
    # bitsandbytes launches a kernel per tensor, and keeps each moment in a byte.
    "adam-8bit": OptimizerCost(operators=10, traffic=4, state=2, state_dtype="int8"),
    # Fused, in two stages, with norms of the gradients, weights and updates between them.
    "lamb": OptimizerCost(operators=3, traffic=13, state=2),
    "none": OptimizerCost(operators=0, traffic=0, state=0),
}
