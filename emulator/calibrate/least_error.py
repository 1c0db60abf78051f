"""Finds the log parameters that make log errors small in the median's sense, under priors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from emulator.costs.table import Floats

GAUSSIAN = 1e9


@dataclass(frozen=True)
class Problem:
    """Minimise sum(weights * loss(errors)) + |(x - prior) / spread|^2 / 2, for x between `low` and `high`."""

    weights: Floats
    prior: Floats
    spread: Floats
    low: Floats
    high: Floats
    outlying: float | Floats
    """Errors above about this count only by their logarithm, so that odd runs cannot drag the rest."""
    smoothing: float | Floats = 0.02
    """Errors below about this count as squares. The default is the difference between two runs of one benchmark."""
    tail: float | Floats = GAUSSIAN
    """The priors are Student's t with these degrees of freedom. With few, they give way to clear evidence."""

    def cost(self, x: Floats, errors: Floats) -> float:
        loss = self.outlying * np.log1p(np.hypot(errors, self.smoothing) / self.outlying)
        squares = (self.tail + 1) * np.log1p(((x - self.prior) / self.spread) ** 2 / self.tail)
        return float(self.weights @ loss + np.sum(squares) / 2)

    def _stiffness(self, x: Floats) -> Floats:
        """Gives the stiffness of the Gaussian priors that stand in for the real ones near x."""
        return (1 + 1 / self.tail) / (self.spread**2 + (x - self.prior) ** 2 / self.tail)

    def curvature(self, errors: Floats, slopes: Floats, x: Floats | None = None) -> tuple[Floats, Floats]:
        """Gives the Hessian of the reweighted least squares that stands in for the cost, and the rows' weights."""
        size = np.hypot(errors, self.smoothing)
        weights = self.weights / (size * (1 + size / self.outlying))
        stiffness = self._stiffness(self.prior if x is None else x)
        return slopes.T @ (slopes * weights[:, None]) + np.diag(stiffness), weights

    def linear_best(self, x: Floats, errors: Floats, slopes: Floats) -> Floats:
        """Finds the minimum as if errors were linear in x, by iteratively reweighted least squares."""
        best = x
        for _ in range(25):
            hessian, weights = self.curvature(errors + slopes @ (best - x), slopes, best)
            pull = slopes.T @ (weights * (slopes @ x - errors)) + self.prior * self._stiffness(best)
            previous, best = best, self._within_bounds(hessian, pull)
            if np.abs(best - previous).max() < 1e-4:
                break
        return best

    def _within_bounds(self, hessian: Floats, pull: Floats) -> Floats:
        free = np.asarray(np.linalg.solve(hessian, pull), dtype=np.float64)
        if np.all((self.low <= free) & (free <= self.high)):
            return free
        from scipy.optimize import lsq_linear

        root = np.linalg.cholesky(hessian)
        bounded: Floats = lsq_linear(root.T, np.linalg.solve(root, pull), (self.low, self.high), "bvls").x
        return bounded

    def improve(
        self, x: Floats, errors: Floats, slopes: Floats, errors_at: Callable[[Floats], Floats]
    ) -> tuple[Floats, Floats]:
        """Takes one Gauss-Newton step, shortened until the real cost falls, and gives x and its errors."""
        step = self.linear_best(x, errors, slopes) - x
        for length in (1.0, 0.5, 0.2):
            tried = errors_at(x + length * step)
            if self.cost(x + length * step, tried) < self.cost(x, errors):
                return x + length * step, tried
        return x, errors
