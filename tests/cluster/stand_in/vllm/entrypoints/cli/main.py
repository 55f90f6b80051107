"""A stand-in for `vllm serve` and `vllm bench serve`. It is faster only with the whole set-up."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module, metadata
from pathlib import Path
from urllib.request import urlopen

from moetune._formats.vllm_decode import ACTIVE

flags = dict(word.partition("=")[::2] for word in sys.argv)


def serve():
    folder, step_ms = os.getenv("VLLM_TUNED_CONFIG_FOLDER"), 10
    if folder and flags.get("--moe-backend") == "triton":
        (plugin,) = metadata.entry_points(group="vllm.general_plugins")
        if import_module(plugin.module).read_choices():
            print(f"{ACTIVE}E=128,N=768 at 1 tokens.")
            step_ms = 8
        print(f"Using configuration from {next(Path(folder).glob('E=*'))} for MoE layer.")
    print("Application startup complete.", flush=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(step_ms).encode())

    HTTPServer(("127.0.0.1", int(flags["--port"])), Handler).serve_forever()


def bench():
    with urlopen(f"http://127.0.0.1:{flags['--port']}") as answer:
        ms = float(answer.read())
    result = {f"median_{name}_ms": ms for name in ("ttft", "tpot", "itl")}
    result["total_output_tokens"] = int(flags["--num-prompts"]) * int(flags["--random-output-len"])
    Path(flags["--result-filename"]).write_text(
        json.dumps(result | {"output_throughput": 1e3 / ms})
    )


{"serve": serve, "bench": bench}[sys.argv[1]]()
