"""Strategies and checks for the property-based tests, which are seeded so that they repeat."""

import copy
import os
import tracemalloc
from contextlib import contextmanager

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from moetune import MoetuneError

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("MOETUNE_TEST_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
_EDGES = (
    0,
    1,
    -1,
    2**31,
    2**63,
    10**400,
    1e308,
    1e-320,
    float("nan"),
    "",
    "\x00",
    "\ud800",
    "../x",
)
values = st.recursive(
    st.sampled_from(_EDGES)
    | st.none()
    | st.booleans()
    | st.integers(-2, 4096)
    | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)


def _paths(value, path=()):
    if isinstance(value, dict | list):
        for key in list(value if isinstance(value, dict) else range(len(value)))[:24]:
            yield (*path, key)
            yield from _paths(value[key], (*path, key))


@st.composite
def mutations(draw, *samples):
    """Return one of the valid samples, with up to three values replaced or removed.

    Random documents would fail the first check. These reach the code behind it.
    """
    document = copy.deepcopy(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 3))):
        if paths := list(_paths(document)):
            *parents, key = paths[draw(st.integers(0, 10**6)) % len(paths)]
            parent = document
            for each in parents:
                parent = parent[each]
            if draw(st.integers(0, 4)):
                parent[key] = draw(values)
            else:
                del parent[key]
    return document


@contextmanager
def bounded_memory(mib=32):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mib * 2**20
    finally:
        tracemalloc.stop()


@contextmanager
def value_or_clear_error():
    with bounded_memory():
        try:
            yield
        except MoetuneError as error:
            assert 10 < len(str(error)) < 1000  # noqa: PT017
