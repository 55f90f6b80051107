"""Predicts untried configs' times from tried ones, with a Gaussian process for each token count.

A walk from the leader to its neighbours stalls where two parameters must change together.
A model of all timings so far sees across such gaps, and says where it knows too little.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from moetune._kernel.config import Config

Array = NDArray[np.float64]
_NOISE = 0.03
_LEFT_OUT = (16, 64, 32, 1, 4, 3)  # about what the engine takes for a missing key
_NEAR = 0.1  # Losses are compressed beyond this, so the fit is spent on the near-best.


class Similarity:
    """How alike the configs of a space are expected to run."""

    def __init__(self, configs: Sequence[Config]) -> None:
        values = np.array([config[:6] for config in configs], dtype=np.float64)
        m, n, k, group, warps, stages = np.where(values > 0, values, _LEFT_OUT).T
        buffers = np.maximum(stages - 1, 0.5)
        self._points: Array = np.stack(
            [
                0.5 * np.log2(m),
                0.35 * np.log2(n),
                0.3 * np.log2(k),
                0.3 * np.sqrt(np.log2(group)),  # Whether to group matters more than by how much.
                0.3 * np.log2(warps),
                0.3 * np.log2(buffers),
                0.2 * np.log2(m * n / warps),  # registers
                0.2 * np.log2((m + n) * k * buffers),  # shared memory
            ],
            axis=1,
        )
        self._rows: dict[int, Array] = {}

    def to(self, index: int) -> Array:
        """The Matérn 3/2 kernel between one config and all."""
        if index not in self._rows:
            distance = np.sqrt(3) * np.linalg.norm(self._points - self._points[index], axis=1)
            self._rows[index] = (1 + distance) * np.exp(-distance)
        return self._rows[index]


class Forecast:
    """Every config's loss against the leader at one token count, and how sure that is."""

    def __init__(self, similarity: Similarity, times: Mapping[int, float]) -> None:
        """`times` is by config index. A config that failed has an infinite time."""
        tried, us = list(times), np.array(list(times.values()))
        loss = np.log1p(np.minimum(np.log(us / us.min()), 1) / _NEAR)
        prior = max(float(np.quantile(loss, 0.8)), 1)  # Most of the space is bad.
        rows = np.array([similarity.to(index) for index in tried])
        whiten = np.linalg.inv(np.linalg.cholesky(rows[:, tried] + _NOISE * np.eye(len(tried))))
        self._similarity = similarity
        self._factors = whiten @ rows
        self._planned: list[Array] = []
        self._scale = max(float(loss.std()), 0.45)
        self._mean: Array = prior + self._factors.T @ (whiten @ (loss - prior))
        self._variance: Array = np.maximum(1 - (self._factors**2).sum(axis=0), 1e-6)
        self._leader = self._mean[tried].min()

    def expected_gain(self) -> Array:
        spread = np.sqrt(self._variance) * self._scale
        z = (self._leader - self._mean) / spread
        below = 0.5 * (1 + np.tanh(0.7979 * z * (1 + 0.0447 * z * z)))  # the normal distribution
        gain: Array = spread * (z * below + 0.3989 * np.exp(-z * z / 2))
        return np.maximum(gain, 0)

    def may_lead(self, index: int) -> bool:
        return bool(self._mean[index] - 1.5 * np.sqrt(self._variance[index]) * self._scale < 0.2)

    def plan(self, index: int) -> None:
        """Count a config as about to be timed, so that a batch does not fill with its likes."""
        factor = self._similarity.to(index) - self._factors[:, index] @ self._factors
        for earlier in self._planned:
            factor -= earlier[index] * earlier
        factor /= np.sqrt(self._variance[index] + _NOISE)
        self._planned.append(factor)
        self._variance = np.maximum(self._variance - factor**2, 1e-6)
