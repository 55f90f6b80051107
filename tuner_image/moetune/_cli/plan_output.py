"""Prints a plan: each shape, its file, and whether a server is likely to read that file."""

import json
from dataclasses import asdict
from typing import Any

from moetune._cli.server import Target
from moetune._formats.engines import ENGINES
from moetune._kernel.setup import Backend
from moetune._kernel.shape import Shape
from moetune._output import console
from moetune._planning.likely_backend import GPUS, gpu_label, likely_backend

_KEYS = ("experts", "top_k", "hidden", "intermediate", "gated", "dtype", "block_shape")


def print_plan(target: Target, device_name: str, *, as_json: bool) -> None:
    gpu, args = gpu_label(device_name), target.args
    rows: list[dict[str, Any]] = []
    lines: list[tuple[Shape, list[str]]] = []
    for shape in target.shapes:
        file = ENGINES[args.engine].file_name(shape, device_name)
        backends = {each: likely_backend(shape, each, args, target.family) for each in GPUS}
        own = backends.get(gpu or "")
        likely = {"backend": own and own.name, "reads_file": own and own.reads_files}
        rows.append({key: asdict(shape)[key] for key in _KEYS} | {"file": file} | likely)
        lines.append((shape, [file, _on_one_gpu(own) if own else _on_each_gpu(backends)]))
    if as_json:
        print(json.dumps({"shapes": rows, "unsure": target.doubts}, indent=2))
    else:
        console.print_plan(lines, target.doubts)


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
