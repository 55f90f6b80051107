"""Asks vLLM for the MoE layers of servers, and says where `plan` disagrees. Needs a GPU.

    python -m benchmarks.engine_answers MODEL ... [--layout="-tp 2" ...]

It prints a line of JSON for each model and layout. All questions go to one process of vLLM.
"""

import argparse
import json
import time
from contextlib import closing
from dataclasses import replace

from moetune._base.errors import MoetuneError
from moetune._cli.server import ServerOptions
from moetune._planning.source import describe
from moetune._runner.process import EngineProcess
from moetune._runner.ray_runtime import local_worker_env
from moetune._runner.workers import WORKERS

_LAYOUTS = ("-tp 4", "-tp 2 -dp 4 --enable-expert-parallel")


def compare(engine: EngineProcess, model: str, layout: str) -> dict[str, object]:
    server, started = ServerOptions(model, server_args=layout), time.monotonic()
    try:
        planned = server.estimate().shapes
    except MoetuneError:
        planned = []
    try:
        files = describe(model).files
        layers = engine.call("layers", files, server.args.words())
    except MoetuneError as error:
        return {"plan": list(map(str, planned)), "error": str(error)}
    # The method's name only helps to guess the backend, which the engine tells anyway.
    ours = {replace(shape, quant_method=None) for shape in planned}
    theirs = {replace(layer.shape, quant_method=None) for layer in layers if layer.shape}
    return {
        "seconds": round(time.monotonic() - started, 1),
        "engine": [f"{each.count} x {each.shape}, {each.backend.name}" for each in layers],
        "only_in_plan": list(map(repr, ours - theirs)),
        "only_in_engine": list(map(repr, theirs - ours)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--layout", action="append")
    args, asker = parser.parse_args(), WORKERS["vllm"].asker
    assert asker is not None
    with closing(EngineProcess(local_worker_env(), asker)) as engine:
        for model in args.models:
            for layout in args.layout or _LAYOUTS:
                answer = {"model": model, "layout": layout} | compare(engine, model, layout)
                print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
