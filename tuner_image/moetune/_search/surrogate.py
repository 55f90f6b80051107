"""Predicts the times of untried configs, with a Gaussian process for each token count.

A local search stalls where two parameters must change together. A model of all timings so far sees
across such gaps, and says where it is uncertain.
"""

from collections.abc import Mapping, Sequence
from math import log2

import numpy as np
from numpy.typing import NDArray

from moetune._kernel.config import Config
from moetune._kernel.parameters import PARAMETERS, pipeline_buffers

Array = NDArray[np.float64]
_NOISE = 0.03
_NEAR = 0.1  # Losses are compressed beyond this, so the fit is spent on the near-best.


class MaternKernel:
    """The Matérn 3/2 covariance between the configs of a space."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self._points: Array = np.array([_coordinates(config) for config in configs])
        self._rows: dict[int, Array] = {}

    def to(self, index: int) -> Array:
        """Return the covariance between one config and all."""
        if index not in self._rows:
            distance = np.sqrt(3) * np.linalg.norm(self._points - self._points[index], axis=1)
            self._rows[index] = (1 + distance) * np.exp(-distance)
        return self._rows[index]


def _coordinates(config: Config) -> list[float]:
    """Return a coordinate for each parameter, and for the two resources that they share."""
    settings = config.settings()
    values = [settings.get(name, row.default) for name, row in PARAMETERS.items()]
    m, n, k, _, warps, stages = values[:6]
    return [
        *(row.encode(value) for row, value in zip(PARAMETERS.values(), values, strict=True)),
        0.2 * log2(m * n / warps),  # registers
        0.2 * log2((m + n) * k * pipeline_buffers(stages)),  # shared memory
    ]


class Posterior:
    """The mean and variance of each config's loss against the best, at one token count."""

    def __init__(self, kernel: MaternKernel, times: Mapping[int, float]) -> None:
        """`times` is by config index. A config that failed has an infinite time."""
        tried, us = list(times), np.array(list(times.values()))
        loss = np.log1p(np.minimum(np.log(us / us.min()), 1) / _NEAR)
        prior = max(float(np.quantile(loss, 0.8)), 1)  # Most of the space is bad.
        rows = np.array([kernel.to(index) for index in tried])
        whiten = np.linalg.inv(np.linalg.cholesky(rows[:, tried] + _NOISE * np.eye(len(tried))))
        self._kernel = kernel
        self._factors = whiten @ rows
        self._pending: list[Array] = []
        self._scale = max(float(loss.std()), 0.45)
        self._mean: Array = prior + self._factors.T @ (whiten @ (loss - prior))
        self._variance: Array = np.maximum(1 - (self._factors**2).sum(axis=0), 1e-6)
        self._best = self._mean[tried].min()

    def expected_improvement(self) -> Array:
        spread = np.sqrt(self._variance) * self._scale
        z = (self._best - self._mean) / spread
        below = 0.5 * (1 + np.tanh(0.7979 * z * (1 + 0.0447 * z * z)))  # the normal distribution
        gain: Array = spread * (z * below + 0.3989 * np.exp(-z * z / 2))
        return np.maximum(gain, 0)

    def may_be_best(self, index: int) -> bool:
        return bool(self._mean[index] - 1.5 * np.sqrt(self._variance[index]) * self._scale < 0.2)

    def add_pending(self, index: int) -> None:
        """Count a config as about to be timed, so that a batch does not fill with similar ones."""
        factor = self._kernel.to(index) - self._factors[:, index] @ self._factors
        for earlier in self._pending:
            factor -= earlier[index] * earlier
        factor /= np.sqrt(self._variance[index] + _NOISE)
        self._pending.append(factor)
        self._variance = np.maximum(self._variance - factor**2, 1e-6)
