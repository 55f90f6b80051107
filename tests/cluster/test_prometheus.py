"""The dashboard's and the alert's queries in a real Prometheus, on pages of a real vLLM."""

import gzip
import json
import re
import shutil
import threading
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import mean

import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from hack.paths import CHART, PROMETHEUS, ROOT, prepared
from hack.processes import Process, free_port, is_listening, wait_for
from moetune_operator._controller.gauges import Gauges, of_pods
from moetune_operator._jobs.observe.serving_pods import ServingPod
from tests.tenant import serving_pod

RECORDED = json.loads(gzip.decompress((ROOT / "tests/cases/vllm_pages.json.gz").read_bytes()))
PER_TOKEN, FIRST = "vllm:request_time_per_output_token_seconds", "vllm:time_to_first_token_seconds"


def slower(page):
    return re.sub(rf"(?m)^({PER_TOKEN}_sum\S*) (.*)", lambda m: f"{m[1]} {float(m[2]) * 1.3}", page)


# By set-up, which is also its pod's name.
PAGES = {"stock": RECORDED, "same": RECORDED, "slow": list(map(slower, RECORDED))}


def controller_page():
    def pod(name):
        body = serving_pod(args=["acme/moe"])
        notes = {} if name == "stock" else {"moetune.dev/files": "h100.a.json=1"}
        owner = {"kind": "StatefulSet", "name": "moe", "controller": True, "apiVersion": "apps/v1"}
        body["metadata"] |= {"name": name, "creationTimestamp": "2026", "annotations": notes}
        body["metadata"]["ownerReferences"], body["spec"]["nodeName"] = [owner], "node"
        return "ml", ServingPod.of(body)

    names = {("ml", "job"): {"same": "same", "slow": "slow"}}
    return generate_latest(Gauges(lambda: of_pods(map(pod, PAGES), {}, names))).decode()


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    left = {name: list(pages) for name, pages in PAGES.items()}

    class Pods(BaseHTTPRequestHandler):
        def do_GET(self):
            pages = left.get(self.path[1:], [controller_page()])
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write((pages.pop(0) if pages else "").encode())

    def ask(expression):
        address = f"http://127.0.0.1:{port}/api/v1/query"
        data = urllib.parse.urlencode({"query": expression}).encode()
        with urllib.request.urlopen(address, data) as answer:
            found = json.load(answer)["data"]["result"]
        return {each["metric"]["setup"]: float(each["value"][1]) for each in found}

    rules = (CHART / "files" / "alerts.yaml").read_text()
    (folder / "rules.yaml").write_text(rules.replace("for: 15m", "for: 1s"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Pods) as pods:
        threading.Thread(target=pods.serve_forever, daemon=True).start()
        targets = [
            {
                "targets": [f"127.0.0.1:{pods.server_port}"],
                "labels": {"__metrics_path__": f"/{name}", "namespace": namespace, "pod": name},
            }
            for namespace, name in (("moetune", "controller"), *(("ml", name) for name in PAGES))
        ]
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "300ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "pods", "static_configs": targets}],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        program = shutil.which("prometheus") or prepared(PROMETHEUS)
        flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        process = Process(
            [program, *flags, f"--web.listen-address=127.0.0.1:{port}"], folder / "log"
        )
        try:
            wait_for("the last pages", lambda: is_listening(port) and not any(left.values()))
            yield ask
        finally:
            process.stop()
            pods.shutdown()


def values(name, pages):
    families = (family for page in pages for family in text_string_to_metric_families(page))
    return [s.value for family in families for s in family.samples if s.name == name]


def increase(name, pages):
    return values(name, pages)[-1] - values(name, pages)[0]


def test_only_the_slower_set_up_raises_the_alert(query):
    firing = 'ALERTS{alertname="MoetuneSetupSlower", alertstate="firing"}'
    assert wait_for("the alert", lambda: query(firing)) == {"slow": 1}


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("Time per", lambda p: increase(f"{PER_TOKEN}_sum", p) / increase(f"{PER_TOKEN}_count", p)),
        ("Time to", lambda p: increase(f"{FIRST}_sum", p) / increase(f"{FIRST}_count", p)),
        ("Load", lambda p: mean(values("vllm:num_requests_running", p))),
        ("Throughput", lambda p: increase("vllm:generation_tokens_total", p) / 600),
    ],
)
def test_a_panel_shows_what_each_set_ups_pages_say(query, title, expected):
    panels = json.loads((CHART / "files" / "dashboard.json").read_text())["panels"]
    (panel,) = (each for each in panels if each["title"].startswith(title))
    expression = panel["targets"][0]["expr"].replace("$__rate_interval", "10m")
    shown = query(re.sub(r"\$namespace|\$workload", ".*", expression))
    # Prometheus extrapolates a rate by up to 1.6 of the 11 intervals between these pages.
    assert shown == pytest.approx({n: expected(pages) for n, pages in PAGES.items()}, rel=0.15)
