import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from moetune import MoetuneError, tune
from moetune._export.sources import find_results
from moetune._store import bucket
from moetune._store.runs import open_store
from moetune._tuning import run
from tests.samples import FAST, SHAPE, result


@pytest.fixture
def s3(monkeypatch):
    """A bucket that refuses uploads with the listed status and code, and then takes them."""
    refusals, stored = [], []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # for "Expect: 100-continue"

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, code = refusals.pop() if refusals else (200, stored.append(self.path))
            body = f"<Error><Code>{code}</Code></Error>".encode() if code else b""
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        monkeypatch.setattr(bucket, "_CONFLICT_DELAYS", (0, 0, 0))
        yield refusals, stored
        server.shutdown()


def test_a_conflict_with_another_write_is_retried_but_not_for_ever(s3):
    refusals, stored = s3
    refusals += [(409, "ConditionalRequestConflict")] * 3
    open_store("s3://tuned").keep(result())
    assert stored[-1].endswith("/result.json")
    refusals += [(409, "ConditionalRequestConflict")] * 100
    with pytest.raises(MoetuneError, match="ConditionalRequestConflict"):
        open_store("s3://tuned").keep(result())


def test_a_result_is_returned_even_if_it_cannot_be_stored(s3, monkeypatch):
    s3[0].append((403, "AccessDenied"))
    tuned = result()
    monkeypatch.setattr(run, "run", lambda *args: tuned)
    with pytest.warns(RuntimeWarning, match="not stored.*AccessDenied"):
        assert tune([SHAPE], store="s3://tuned") is tuned


def test_a_result_from_the_future_is_neither_reused_nor_taken_for_the_newest(tmp_path):
    store, honest = open_store(str(tmp_path)), result()
    future = {"created": datetime(2999, 1, 1, tzinfo=UTC)}
    postdated = result(winner=FAST._replace(stages=7)).model_copy(update=future)
    fingerprint = honest.shapes[0].fingerprint
    store.keep(postdated)
    assert store.find(fingerprint, replay=False) is None
    store.keep(honest)
    assert store.find(fingerprint, replay=False).configs == honest.shapes[0].configs
    assert find_results(str(tmp_path)) == [honest, postdated]


@pytest.mark.parametrize(("version", "reused"), [("0.1.0", False), ("0.10.0", True), ("x", False)])
def test_only_a_result_of_todays_method_or_a_later_one_is_reused(tmp_path, version, reused):
    store, tuned = open_store(str(tmp_path)), result()
    store.keep(tuned.model_copy(update={"tuner_version": version}))
    assert bool(store.find(tuned.shapes[0].fingerprint, replay=False)) == reused
