"""The plugin's kernels on a real GPU, without vLLM. The tests may share one GPU."""

import pytest

from moetune._plugin.kernels import KERNELS

torch = pytest.importorskip("torch")
from tests.kernel_cases import KINDS, ROUTINGS, candidates, guarded, largest_tiles, random_case  # noqa: E402

ENGINE, DEVICE = "triton", "cuda"
SIZES = {
    "decode": ("decode", 2),
    "small": ("grouped", 5),
    "large": ("grouped", 700),
    "largest": ("grouped", 900),
}


def prepared(kind, size):
    """Return a case, its token count, and what launches a candidate on it."""
    (name, tokens), (major, minor) = SIZES[size], torch.cuda.get_device_capability()
    case = random_case(kind, tokens, DEVICE, 10 * major + minor)
    parameters = candidates(name, case.form.layer, tokens)[0]
    if size == "largest":
        parameters = largest_tiles(case.form.layer)
    elif name == "grouped" and list(KINDS).index(kind) % 2:
        parameters |= {"down.holds": 1, "down.stages": 2}
    print(case.form, parameters)
    return case, tokens, lambda each: KERNELS[name].code.launch(each.form, each.given, parameters)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", KINDS)
def test_any_routing_is_right_and_stays_in_bounds(kind, size):
    case, tokens, launch = prepared(kind, size)
    errors = {}
    for routing in ROUTINGS:
        routed = case.routed(routing, tokens)
        with guarded():
            errors[routing] = routed.error(launch(routed))
    print(errors)
    assert max(errors.values()) < KERNELS[SIZES[size][0]].tolerance(case.form.layer)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", ["16 bits, interleaved", "blocks"])
def test_every_run_gives_the_same_bits_also_in_a_graph_and_on_two_streams(kind, size):
    case, tokens, launch = prepared(kind, size)
    first, second = (case.routed(routing, tokens) for routing in ("random", "named twice"))
    expected = [launch(first), launch(second)]
    graphs, streams = [torch.cuda.CUDAGraph() for _ in "ab"], [torch.cuda.Stream() for _ in "ab"]
    outputs = []
    for graph, each in zip(graphs, (first, second), strict=True):
        with torch.cuda.graph(graph):
            outputs.append([launch(each) for _ in range(10)])
    for _ in range(10):
        for graph, stream, each, own in zip(graphs, streams, (first, second), outputs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                own.append(launch(each))
        torch.cuda.synchronize()
        assert all(a.equal(b) for a, own in zip(expected, outputs, strict=True) for b in own)

    for name in ("inputs", "ids", "shares"):
        getattr(first.given, name).copy_(getattr(second.given, name))
    graphs[0].replay()
    assert outputs[0][0].equal(expected[1])
