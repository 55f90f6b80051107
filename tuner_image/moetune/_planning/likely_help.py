"""Estimates what could make a layer faster: files, the plugin or a flag. It needs no GPU."""

from moetune._formats.arguments import Role
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.setup import Backend
from moetune._kernel.shape import Shape
from moetune._planning.server_args import ServerArgs
from moetune._plugin.layer import ACTIVATIONS

FILES, PLUGIN, FLAG = "files", "the plugin", "a flag"
# The values of --moe-backend whose weights the plugin reads in place.
READABLE = ("triton", "cutlass", "flashinfer_cutlass", "flashinfer_cutedsl")


def what_helps(shape: Shape, gpu: str, args: ServerArgs, backend: Backend) -> list[str]:
    """`gpu` is a label of `GPUS`, and `backend` is the server's likely one there."""
    is_flashinfer = backend.name == "FlashInfer" and gpu != "B200"  # There, it routes by itself.
    is_readable = is_flashinfer or backend.name.lower() in READABLE
    is_auto = args.moe_backend in (None, "auto")
    # Triton is behind the kernels that are made for 4-bit weights.
    may_switch = bool(backend.flag) and is_auto and shape.weight_bits > 4
    plugin = _plugin_takes(shape, args) and (is_readable or may_switch)
    found = {
        FILES: backend.reads_files is not False or bool(args.is_on(Role.LORA) and backend.flag),
        PLUGIN: plugin,
        # Triton wins over FlashInfer only at counts that the plugin takes without a flag.
        FLAG: may_switch and not (plugin and is_flashinfer),
    }
    return [name for name, helps in found.items() if helps]


def why_nothing_helps(shape: Shape, backend: Backend) -> str:
    if shape.weight_bits == 4:
        return f"moetune has nothing faster than {backend.name} for 4-bit weights."
    return f"Its backend, {backend.name}, reads no file, and the plugin cannot take its layer."


def _plugin_takes(shape: Shape, args: ServerArgs) -> bool:
    is_plain = shape.gated and shape.activation in ACTIVATIONS and not shape.bias
    has_type = shape.weight_bits == 16 or shape.dtype == "fp8_w8a8"
    runs_alone = not args.is_on(Role.LORA) and args.number(Role.DATA) in (None, 1)
    has_plugin = Feature.PLUGIN in ENGINES[args.engine].features
    return is_plain and has_type and runs_alone and has_plugin
