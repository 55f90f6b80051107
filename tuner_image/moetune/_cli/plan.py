"""The command that prints each shape, its file, and whether a server is likely to read that."""

import json
from typing import Annotated, Any

import typer

from moetune._cli import flags
from moetune._cli.server import ServerOptions, with_server_options
from moetune._formats.engines import ENGINES
from moetune._kernel.setup import Backend
from moetune._output import console
from moetune._planning.likely_backend import GPUS, gpu_label, likely_backend

_KEYS = ("experts", "top_k", "hidden", "intermediate", "gated", "dtype", "block_shape")


@with_server_options(without=["moe_backend"])
def plan(
    server: ServerOptions,
    device_name: Annotated[
        str, typer.Option(help="The GPU's name, as nvidia-smi prints it.")
    ] = "<device>",
    as_json: flags.AsJson = False,
) -> None:
    """Show each GPU's share of the MoE layer, and its file's name. Needs no GPU."""
    args, (shapes, doubts, family) = server.args, server.estimate()
    rows: list[dict[str, Any]] = []
    lines: list[tuple[str, str]] = []
    for shape in shapes:
        file = ENGINES[args.engine].file_name(shape, device_name.strip())
        backends = {each: likely_backend(shape, each, args, family) for each in GPUS}
        own = backends.get(gpu_label(device_name) or "")
        likely = {"backend": own and own.name, "reads_file": own and own.reads_files}
        rows.append({key: getattr(shape, key) for key in _KEYS} | {"file": file} | likely)
        outlook = _on_one_gpu(own) if own else _on_each_gpu(backends)
        lines += [(str(shape), "bold"), (f"  {file}\n  {outlook}", "")]
    if as_json:
        print(json.dumps({"shapes": rows, "unsure": doubts}, indent=2))
    else:
        console.print_lines(*lines, *((f"Unsure: {each}", "yellow") for each in doubts))


def _on_one_gpu(backend: Backend) -> str:
    if backend.reads_files is None:
        return f"The backend is {backend.name}, which may not read this file."
    cure = f" To use it, start the server with {backend.flag}." if backend.flag else ""
    verb = "reads" if backend.reads_files else "ignores"
    return f"The likely backend on this GPU is {backend.name}, which {verb} this file.{cure}"


def _on_each_gpu(backends: dict[str, Backend]) -> str:
    if reading := [gpu for gpu, backend in backends.items() if backend.reads_files]:
        return f"A server is likely to read this file on: {', '.join(reading)}."
    return "A server is not known to read this file on any GPU."
