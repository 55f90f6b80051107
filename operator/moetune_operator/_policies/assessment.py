"""Tells from a server's flags and layers what could make it faster. It needs no GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moetune._formats.arguments import Role
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.candidate import TRITON
from moetune._kernel.setup import Backend
from moetune._kernel.shape import Shape
from moetune._planning.likely_backend import gpu_label, likely_backend
from moetune._planning.server_args import ServerArgs
from moetune._plugin.layer import ACTIVATIONS
from moetune_operator._kube.nodes import Node
from moetune_operator._servers.container import Server
from moetune_operator._servers.placement import Placement

# The values of --moe-backend whose weights the plugin reads in place.
_READABLE = ("triton", "cutlass", "flashinfer_cutlass", "flashinfer_cutedsl")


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
    usable = _READABLE if Feature.PLUGIN in engine.features else (TRITON,)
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
    helps = dict.fromkeys(n for each in every for n in _what_helps(*each, args))
    reason = why_skipped(server)
    if every and not (reason or helps or None in labels):
        reason = _why_nothing_helps(every[0][0], every[0][2])
    return Assessment(reason is None, reason, layer, likely, () if reason else tuple(helps))


def _what_helps(shape: Shape, gpu: str, backend: Backend, args: ServerArgs) -> list[str]:
    """`gpu` is a label of `GPUS`, and `backend` is the server's likely one there."""
    is_flashinfer = backend.name == "FlashInfer" and gpu != "B200"  # There, it routes by itself.
    is_readable = is_flashinfer or backend.name.lower() in _READABLE
    is_auto = args.moe_backend in (None, "auto")
    # Triton is behind the kernels that are made for 4-bit weights.
    may_switch = bool(backend.flag) and is_auto and shape.weight_bits > 4
    plugin = _plugin_takes(shape, args) and (is_readable or may_switch)
    found = {
        "files": backend.reads_files is not False or bool(args.is_on(Role.LORA) and backend.flag),
        "the plugin": plugin,
        # Triton wins over FlashInfer only at counts that the plugin takes without a flag.
        "a flag": may_switch and not (plugin and is_flashinfer),
    }
    return [name for name, helps in found.items() if helps]


def _why_nothing_helps(shape: Shape, backend: Backend) -> str:
    if shape.weight_bits == 4:
        return f"moetune has nothing faster than {backend.name} for 4-bit weights."
    return f"Its backend, {backend.name}, reads no file, and the plugin cannot take its layer."


def _plugin_takes(shape: Shape, args: ServerArgs) -> bool:
    is_plain = shape.gated and shape.activation in ACTIVATIONS and not shape.bias
    has_type = shape.weight_bits == 16 or shape.dtype == "fp8_w8a8"
    runs_alone = not args.is_on(Role.LORA) and args.number(Role.DATA) in (None, 1)
    has_plugin = Feature.PLUGIN in ENGINES[args.engine].features
    return is_plain and has_type and runs_alone and has_plugin
