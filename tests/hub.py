"""Answers on loopback as the Hugging Face hub does, for the real client to talk to."""

import hashlib
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.samples import DENSE, QWEN, QWEN_FP8

TOKEN = "hf_test"
MODELS = {
    "acme/moe": {"config.json": QWEN},
    "acme/moe-fp8": {"config.json": QWEN_FP8},
    "acme/gated": {"config.json": QWEN},
    "acme/dense": {"config.json": DENSE},
    "acme/nvfp4": {
        "config.json": QWEN,
        "hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}},
    },
    "acme/empty": {},
    # A number is the status that the hub answers with.
    **{f"acme/{n}": {"config.json": QWEN, "hf_quant_config.json": n} for n in (403, 429, 503)},
}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.body = b""
        path = urlsplit(self.path).path  # Asked as a proxy, it gets the whole address.
        model, _, rest = path.lstrip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        if model not in MODELS:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif model == "acme/gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif revision not in ("main", "a" * 40):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif name not in MODELS[model]:
            self.answer(404, {"X-Error-Code": "EntryNotFound"})
        elif isinstance(status := MODELS[model][name], int):
            self.answer(status, {"Retry-After": 0})
        else:
            self.body = json.dumps(MODELS[model][name]).encode()
            tag = hashlib.sha1(self.body).hexdigest()
            self.answer(200, {"ETag": f'"{tag}"', "X-Repo-Commit": "a" * 40})

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(self.body)}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def serve_hub(certificate=None, key=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()
