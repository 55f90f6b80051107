"""Compiles the likeliest candidates of the plugin's kernels for a GPU that is not there."""

import json
import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from moetune._plugin.kernels import KERNELS
from moetune._plugin.layer import Layer
from moetune._worker.gpu.triton_cache import noting_kernels
from tests.kernel_cases import KINDS, candidates, case_of


def compiled(capability, name, kind, tokens):
    """Return the most shared memory of any launch, and which of Hopper's features they use."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    weights, layout, repeats = KINDS[kind]
    layer, code = Layer(4, 8, 2, 1024, 256, "silu", "bfloat16", weights), KERNELS[name].code
    case = case_of(layer, layout, repeats, capability=capability).routed("random", 4)
    functions = {function.__name__: function for function in code.FUNCTIONS}
    for function in code.FUNCTIONS:
        function.device_caches.clear()
    with noting_kernels(code.FUNCTIONS) as noted:
        code.launch(case.form, case.given, candidates(name, layer, tokens)[0])
    assert [each.name for each in noted] == list(functions)
    builds = [functions[each.name].preload(each.specialisation) for each in noted]
    assert all(build.asm["cubin"] for build in builds)
    ptx = "".join(build.asm["ptx"] for build in builds)
    features = [each for each in ("griddepcontrol", "cp.async.bulk") if each in ptx]
    return max(build.metadata.shared for build in builds), features


print(json.dumps([compiled(*case) for case in json.loads(sys.argv[1])]))
