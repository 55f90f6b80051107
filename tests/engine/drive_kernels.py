"""Runs the plugin's kernels under Triton's interpreter, and checks each address that they touch."""

import json
import os
import sys
import warnings
from contextlib import contextmanager, suppress
from unittest.mock import patch

import interpreted
import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from moetune._plugin.kernels import KERNELS
from moetune._plugin.layer import Layer
from tests.kernel_cases import (
    KINDS,
    ROUTINGS,
    case_of,
    guarded,
    largest_tiles,
    random_case,
    random_parameters,
    with_zero_blocks,
)


@contextmanager
def within(given, buffers):
    """Let a kernel read its tensors, and write only the buffers that it has made."""

    def checking(name, mask_at, readable=()):
        original = getattr(InterpreterBuilder, name)

        def checked(self, *args, **options):
            pointers = args[1 if "atomic" in name else 0].data
            at = pointers[np.broadcast_to(args[mask_at].data, pointers.shape).astype(bool)]
            spans = [
                (t.data_ptr(), t.data_ptr() + len(t) * t.stride(0) * t.itemsize)
                for t in (*readable, *buffers)
            ]
            if at.size and not any(a <= at.min() and at.max() < b for a, b in spans):
                raise IndexError(f"{name} is out of bounds")
            return original(self, *args, **options)

        return patch.object(InterpreterBuilder, name, checked)

    with (
        checking("create_masked_load", 1, [t for t in given if isinstance(t, torch.Tensor)]),
        checking("create_masked_store", 2),
        checking("create_atomic_rmw", 3),
    ):
        yield


def launch(name, case, parameters):
    with guarded() as buffers, within(case.given, buffers):
        return KERNELS[name].code.launch(case.form, case.given, parameters)


def tolerance_used(name, kind, seed):
    routing = ROUTINGS[seed % len(ROUTINGS)]
    case = random_case(kind, seed).routed(routing, 19 if name == "grouped" else 2)
    parameters = random_parameters(name, case.form.layer, f"{kind} {seed}")
    if name == "decode":  # Its small tiles would take the interpreter minutes.
        parameters |= {"up.rows": 16, "down.rows": 16, "up.columns": 256, "down.columns": 128}
    print(name, kind, seed, routing, case.form, parameters, file=sys.stderr)
    return case.error(launch(name, case, parameters)) / KERNELS[name].tolerance(case.form.layer)


def small_case(kind):
    case = random_case(kind, 0).routed("random", 12)
    return case, random_parameters("grouped", case.form.layer, 0)


def in_another_order():
    """A token's place in its expert's list follows the order in which the programs run."""
    case, parameters = small_case("blocks")
    given = {name: getattr(case.given, name).flip(0) for name in ("inputs", "ids", "shares")}
    flipped = case._replace(given=case.given._replace(**given))
    return launch("grouped", case, parameters).equal(launch("grouped", flipped, parameters).flip(0))


def after_a_failure():
    case, parameters = small_case("by channel")
    with patch.object(KERNELS["grouped"].code, "project_down", None), suppress(TypeError):
        launch("grouped", case, parameters)
    return case.error(launch("grouped", case, parameters))


def in_borrowed_memory():
    case, parameters = small_case("blocks")
    lent = torch.full([2**16], 255, dtype=torch.uint8)
    given = case.given._replace(borrow=lambda size: lent[:size])
    output = KERNELS["grouped"].code.launch(case.form, given, parameters)
    return [output.equal(launch("grouped", case, parameters)), bool(lent.ne(255).any())]


def in_the_largest_tiles():
    """These rescale their sums for each block, which a scale of 0 must not break."""
    layer = Layer(2, 2, 2, 384, 384, "silu", "bfloat16", "fp8 by 128x128")
    case = with_zero_blocks(case_of(layer).routed("random", 12))
    return case.error(launch("grouped", case, largest_tiles(layer)))


interpreted.gpu()
warnings.simplefilter("ignore")  # NumPy's, of values that are not finite
rounds = int(os.environ.get("MOETUNE_TEST_EXAMPLES", 1))
seeds = {"grouped": range(0, len(ROUTINGS) * rounds, 2), "decode": range(rounds)}
answers = {
    name: {
        kind: [tolerance_used(name, kind, seed + at) for seed in seeds[name]]
        for at, kind in enumerate(KINDS)
    }
    for name in KERNELS
}
others = in_another_order, after_a_failure, in_borrowed_memory, in_the_largest_tiles
print(json.dumps(answers | {each.__name__: each() for each in others}))
