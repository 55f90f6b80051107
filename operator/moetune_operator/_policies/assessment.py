"""Tells from a server's flags and layers whether there is anything to tune. It needs no GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moetune._formats.engines import ENGINES
from moetune._kernel.candidate import TRITON
from moetune._kernel.shape import Shape
from moetune._planning.likely_backend import gpu_label, likely_backend
from moetune_operator._kube.nodes import Node
from moetune_operator._servers.container import Server
from moetune_operator._servers.placement import Placement


@dataclass(frozen=True)
class Assessment:
    tunable: bool | None = None  # None while that is not known
    reason: str | None = None  # why it is skipped, or what is being waited for
    layer: str | None = None
    likely_backend: str | None = None


def why_skipped(server: Server) -> str | None:
    """Return why a server gains nothing from a tuning, if its flags alone show that."""
    if server.args is None:
        return None
    engine, backend = ENGINES[server.args.engine], server.args.moe_backend
    if server.is_batched:
        return f"It uses {engine.title}'s batched kernel, which moetune does not tune."
    if why := server.args.why_no_file:
        return f"It has {why}, under which {engine.title} reads no file."
    if backend not in (None, "auto", TRITON):
        return f"It has {engine.backend_flag(str(backend))}, which reads no file."
    return None


def assess(
    server: Server,
    shapes: Sequence[Shape],
    placements: Sequence[Placement],
    nodes: Iterable[Node],
    family: str,
) -> Assessment:
    """`shapes` is empty if only the engine can tell them."""
    assert server.args is not None
    args = server.args
    reachable = (node for node in nodes if any(each.fits(node) for each in placements))
    gpus = sorted(
        {gpu for node in reachable if node.gpu_type and (gpu := gpu_label(node.gpu_type[1]))}
    )
    found = {gpu: [likely_backend(each, gpu, args, family) for each in shapes] for gpu in gpus}
    names = {gpu: "/".join(dict.fromkeys(b.name for b in each)) for gpu, each in found.items()}
    several = len(set(names.values())) > 1
    texts = dict.fromkeys(f"{name} on {gpu}" if several else name for gpu, name in names.items())
    layer, likely = "; ".join(map(str, shapes)) or None, "; ".join(filter(None, texts)) or None
    backends = [backend for each in found.values() for backend in each]
    reason = why_skipped(server)
    if not reason and backends and all(b.reads_files is False and not b.flag for b in backends):
        reason = "The Triton backend cannot serve these weights on its GPUs."
    return Assessment(reason is None, reason, layer, likely)
