"""The kubelet's endpoint for containers' logs, through which the API server reads them."""

import ssl
import threading
from collections.abc import Callable
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit


def serve_logs(read: Callable[[str, str], str], keys: Path, cleanup: ExitStack) -> int:
    """Answer with `read(pod, container)` on loopback, and return the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            address = urlsplit(self.path)
            log = read(*address.path.split("/")[-2:]).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(log[: int(parse_qs(address.query).get("limitBytes", [len(log)])[0])])

        def log_message(self, format: str, *args: object) -> None:
            pass

    server, tls = (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    tls.load_cert_chain(keys / "tls.crt", keys / "tls.key")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    cleanup.callback(server.shutdown)
    return server.server_port
