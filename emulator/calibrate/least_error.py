"""Finds the log parameters that make log errors small in the median's sense, under Gaussian priors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from emulator.costs.table import Floats

_SMOOTHING = 0.02
"""Errors below about this, the difference between two runs of one benchmark, count as squares."""


@dataclass(frozen=True)
class Problem:
    """Minimise sum(weights * loss(errors)) + |(x - prior) / spread|^2 / 2, for x between `low` and `high`."""

    weights: Floats
    prior: Floats
    spread: Floats
    low: Floats
    high: Floats
    outlying: float
    """Errors above about this count only by their logarithm, so that odd runs cannot drag the rest."""

    def cost(self, x: Floats, errors: Floats) -> float:
        loss = self.outlying * np.log1p(np.hypot(errors, _SMOOTHING) / self.outlying)
        return float(self.weights @ loss + np.sum(((x - self.prior) / self.spread) ** 2) / 2)

    def curvature(self, errors: Floats, slopes: Floats) -> tuple[Floats, Floats]:
        """The Hessian of the reweighted least squares that stands in for the cost, and the rows' weights."""
        size = np.hypot(errors, _SMOOTHING)
        weights = self.weights / (size * (1 + size / self.outlying))
        return slopes.T @ (slopes * weights[:, None]) + np.diag(self.spread**-2), weights

    def linear_best(self, x: Floats, errors: Floats, slopes: Floats) -> Floats:
        """The minimum if errors were linear in x, by iteratively reweighted least squares."""
        from scipy.optimize import lsq_linear

        best = x
        for _ in range(25):
            hessian, weights = self.curvature(errors + slopes @ (best - x), slopes)
            pull = slopes.T @ (weights * (slopes @ x - errors)) + self.prior / self.spread**2
            root = np.linalg.cholesky(hessian)
            best = lsq_linear(root.T, np.linalg.solve(root, pull), (self.low, self.high), method="bvls").x
        return best

    def improve(
        self, x: Floats, errors: Floats, slopes: Floats, errors_at: Callable[[Floats], Floats]
    ) -> tuple[Floats, Floats]:
        """One Gauss-Newton step, shortened until the real cost falls. Returns x and its errors."""
        step = self.linear_best(x, errors, slopes) - x
        for length in (1.0, 0.5, 0.2):
            tried = errors_at(x + length * step)
            if self.cost(x + length * step, tried) < self.cost(x, errors):
                return x + length * step, tried
        return x, errors
