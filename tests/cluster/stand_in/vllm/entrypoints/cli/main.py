"""A stand-in for `vllm serve` and `vllm bench serve`. It is faster only with the whole set-up."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import urlopen

from tests.whole_engine import serves_with_plugin

flags = dict(word.partition("=")[::2] for word in sys.argv)


def serve():
    step_ms = 8 if serves_with_plugin(flags.get("--moe-backend", "cutlass")) else 10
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
