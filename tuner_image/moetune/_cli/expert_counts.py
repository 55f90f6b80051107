"""Reads how many tokens each expert got in service, as `--expert-counts` gives it."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moetune._base.errors import MoetuneError, summary
from moetune._base.files import read_bytes, read_json_or_yaml
from moetune._records.options import MAX_EXPERTS

_KEY = "logical_count"  # under which SGLang's recorder and its load balancer keep the counts
_MAX_COUNTS = 2**22
_TOTAL = 10**9  # Fractions become whole numbers that add up to about this.


def read_expert_counts(path: Path) -> tuple[int, ...]:
    """Read a list of counts, or a matrix with a row for each layer, from JSON, YAML or .npy."""
    try:
        return _one_row(_read_array(path))
    except ValueError as error:
        raise MoetuneError(f"{path} must list how many tokens each expert got: {error}.") from None


def _read_array(path: Path) -> NDArray[np.float64]:
    data: Any = read_bytes(path) if path.suffix.lower() == ".npy" else read_json_or_yaml(path)
    if isinstance(data, dict):
        data = next((value for key, value in data.items() if str(key).lower() == _KEY), None)
        if data is None:
            raise ValueError(f"it has no key {_KEY}")
    try:
        array = np.load(io.BytesIO(data)) if isinstance(data, bytes) else np.array(data, float)
        is_usable = array.dtype.kind in "iuf" and array.size <= _MAX_COUNTS
    except Exception as error:  # numpy has a dozen ways to refuse a damaged file.
        raise ValueError(f"it is no array of numbers with equal rows ({summary(error)})") from None
    if not is_usable:
        raise ValueError(f"it must hold numbers, and {_MAX_COUNTS:,} at most")
    return np.asarray(array, np.float64)


def _one_row(counts: NDArray[np.float64]) -> tuple[int, ...]:
    if not (1 <= counts.ndim <= 3 and 0 < counts.shape[-1] <= MAX_EXPERTS):
        raise ValueError(f"it must be a row of 1 to {MAX_EXPERTS} counts, or one for each layer")
    if not ((counts >= 0) & (counts <= 2**53)).all():
        raise ValueError("a count is negative, too large or no number")
    if not counts.any():
        raise ValueError("the counts are all zero")
    if counts.ndim == 1 and (counts == counts.round()).all():
        return tuple(map(int, counts))
    # A third axis is a recording's steps.
    layers = counts.sum(axis=0) if counts.ndim == 3 else np.atleast_2d(counts)
    layers = layers[layers.any(axis=1)]  # Dense layers have rows of zeros.
    # Each layer favours other experts, so a sum by expert would look nearly uniform. A kernel only
    # meets one layer at a time. So the busiest experts are averaged, then the next, and so on.
    by_rank = np.sort(layers / layers.sum(axis=1, keepdims=True))[:, ::-1].mean(axis=0)
    return tuple(map(int, (by_rank * _TOTAL).round()))
