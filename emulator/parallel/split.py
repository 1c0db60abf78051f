"""The degrees by which a model's layers are divided among ranks."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from emulator.common.errors import InputError

_MAX_CONTEXT = 128


class Split(Struct, frozen=True, kw_only=True):
    tensor: int = 1
    sequence_parallel: bool = False
    tensor_overlap: bool = False
    context: int = 1
    expert: int = 1
    """Above 1, every tensor rank routes its own share of the tokens, and only `expert_tensor` divides an expert.
    At 1, tensor parallelism divides each expert like any MLP."""
    expert_tensor: int = 1
    deepep: bool = False
    """Whether tokens travel as they are, and are copied for their experts on arrival."""
    imbalance: float = 1.0
    """Tokens on the fullest expert rank, over the mean."""

    @property
    def divides_stream(self) -> bool:
        """Whether each tensor rank holds only its share of the tokens between the divided layers."""
        return self.sequence_parallel and self.tensor > 1

    def check(self, length: int) -> None:
        """Refuses what no model can do with samples of `length` tokens."""

        def context_fault(degree: int) -> str | None:
            if degree > _MAX_CONTEXT:
                return f"the limit is {_MAX_CONTEXT}"
            uneven = degree > 1 and length % (2 * degree)
            cause = f"each rank takes two equal slices of the sequence, and {length:,} tokens do not make {2 * degree}"
            return cause if uneven else None

        check_degree("cp", self.context, _MAX_CONTEXT, context_fault)
        if self.tensor > 1 and self.tensor_overlap and not self.sequence_parallel:
            raise InputError(
                "tp_overlap hides the collectives of sequence parallelism. Set sequence_parallel too."
            )
        if not self.imbalance >= 1:
            raise InputError(
                f"the fullest expert rank holds at least the mean, so {self.imbalance} must be 1 or more."
            )


def check_degree(field: str, degree: int, most: int, fault: Callable[[int], str | None]) -> None:
    """Refuses a degree that has a fault, and names the nearest up to `most` that has none."""
    if cause := fault(degree) if degree >= 1 else "a degree is at least 1":
        sound = (count for count in range(1, most + 1) if not fault(count))
        nearest = min(sound, key=lambda count: abs(count - degree))
        raise InputError(
            f"{field}={degree} cannot exist: {cause}. The nearest that can is {field}={nearest}."
        )


def check_divides(degree: int, count: int, what: str, flag: str = "--tp") -> None:
    if count % degree:
        divisors = (number for number in range(1, 2 * degree) if count % number == 0)
        nearest = min(divisors, key=lambda number: abs(number - degree))
        raise InputError(f"{degree} does not divide {what}. Use {flag} {nearest}.", flag)
