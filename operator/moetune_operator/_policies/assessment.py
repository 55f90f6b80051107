"""Tells from a server's flags and layers what could make it faster. It needs no GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.candidate import TRITON
from moetune._kernel.shape import Shape
from moetune._planning.likely_backend import gpu_label, likely_backend
from moetune._planning.likely_help import READABLE, what_helps, why_nothing_helps
from moetune_operator._kube.nodes import Node
from moetune_operator._servers.container import Server
from moetune_operator._servers.placement import Placement


@dataclass(frozen=True)
class Assessment:
    tunable: bool | None = None  # None while that is not known
    reason: str | None = None  # why it is skipped, or what is being waited for
    layer: str | None = None
    likely_backend: str | None = None
    helps: tuple[str, ...] = ()  # empty too if only a tuning can tell


def why_skipped(server: Server) -> str | None:
    """Return why a server gains nothing from a tuning, if its flags alone show that."""
    if server.args is None:
        return None
    engine, backend = ENGINES[server.args.engine], server.args.moe_backend
    if server.is_batched:
        return f"It uses {engine.title}'s batched kernel, which moetune does not tune."
    if why := server.args.why_no_file:
        return f"It has {why}, under which {engine.title} reads no file."
    usable = READABLE if Feature.PLUGIN in engine.features else (TRITON,)
    if backend not in (None, "auto", *usable):
        return f"It has {engine.backend_flag(str(backend))}, which reads no file."
    return None


def gpu_types(placements: Sequence[Placement], nodes: Iterable[Node]) -> list[str]:
    """Return the GPU types that pods can land on, or else those that their selectors name."""
    reachable = [node for node in nodes if any(each.fits(node) for each in placements)]
    named = (Node(each.node_labels) for each in placements)
    return sorted({node.gpu_type[1] for node in reachable or named if node.gpu_type})


def assess(
    server: Server, shapes: Sequence[Shape], types: Sequence[str], family: str
) -> Assessment:
    """`shapes` is empty if only the engine can tell them. `types` name its GPUs."""
    assert server.args is not None
    args, labels = server.args, set(map(gpu_label, types))
    found = {
        gpu: [(shape, likely_backend(shape, gpu, args, family)) for shape in shapes]
        for gpu in sorted(filter(None, labels))
    }
    names = {gpu: "/".join(dict.fromkeys(b.name for _, b in each)) for gpu, each in found.items()}
    several = len(set(names.values())) > 1
    texts = dict.fromkeys(f"{name} on {gpu}" if several else name for gpu, name in names.items())
    layer, likely = "; ".join(map(str, shapes)) or None, "; ".join(filter(None, texts)) or None
    every = [(shape, gpu, backend) for gpu, each in found.items() for shape, backend in each]
    helps = dict.fromkeys(n for s, gpu, backend in every for n in what_helps(s, gpu, args, backend))
    reason = why_skipped(server)
    if every and not (reason or helps or None in labels):
        reason = why_nothing_helps(every[0][0], every[0][2])
    return Assessment(reason is None, reason, layer, likely, () if reason else tuple(helps))
