"""The chart's PodMonitor, alerts and dashboard, and the health check for Argo CD."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client import REGISTRY

from hack.paths import CHART, CLUSTER, PROMTOOL, ROOT, prepared
from moetune_operator._controller.gauges import Gauges, of_resources
from moetune_operator._resource.policy import PolicyStatus
from moetune_operator._runtime.metrics import StatusSummary
from tests.samples import against, verified
from tests.world import World


def run(program, *args, stdin=""):
    path = shutil.which(program) or PROMTOOL if program == "promtool" else CLUSTER / "bin" / program
    command = [prepared(Path(path)), *args]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def rendered():
    on = {"enabled": True, "labels": {"release": "mine"}}
    values = {"monitoring": dict.fromkeys(["podMonitor", "alerts", "dashboard"], on)}
    text = run("helm", "template", "m", CHART, "-f", "-", stdin=json.dumps(values))
    return [each for each in yaml.safe_load_all(text) if each]


def only(rendered, kind):
    (found,) = [each for each in rendered if each["kind"] == kind]
    assert found["metadata"]["labels"]["release"] == "mine"
    return found


def samples_of(world):
    metadata = {"namespace": "team", "name": "qwen3", "generation": world.generation}
    job = StatusSummary.of({"metadata": metadata, "status": world.status.manifest()})
    families = Gauges(lambda: of_resources([job], {"all": PolicyStatus(found=1)})).collect()
    return [sample for family in families for sample in family.samples]


def tuned_world():
    world = World()
    world.end(output=verified(against(2, 2), "triton").model_dump_json())
    return world


def test_the_pod_monitor_finds_both_components(rendered):
    monitor = only(rendered, "PodMonitor")["spec"]
    pods = [each["spec"]["template"] for each in rendered if each["kind"] == "Deployment"]
    assert len(pods) == 2
    for pod in pods:
        assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        ports = [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
        assert monitor["podMetricsEndpoints"][0]["port"] in ports


def test_each_alert_fires_for_its_cause_alone():
    run("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml"))


def test_every_query_is_valid_and_names_metrics_that_exist(rendered, tmp_path):
    rules = only(rendered, "PrometheusRule")["spec"]
    panels = json.loads(only(rendered, "ConfigMap")["data"]["moetune.json"])["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules["groups"][0]["rules"] += [
        {"record": f"q{n}", "expr": q.replace("$__rate_interval", "1m")}
        for n, q in enumerate(queries)
    ]
    (tmp_path / "rules.yaml").write_text(text := yaml.safe_dump(rules))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
    counters = {f"{each.name}_total" for each in REGISTRY.collect() if each.type == "counter"}
    gauges = {each.name for each in Gauges(list).collect()}
    assert set(re.findall(r"(?<!:)moetune_\w+", text)) <= counters | gauges


def test_a_jobs_gain_and_conditions_are_metrics():
    found = {(s.name, *list(s.labels.values())[2:]): s.value for s in samples_of(tuned_world())}
    assert found.items() >= {
        (("moetune_gain", "h100", "layer"), 2),
        (("moetune_gain", "h100", "step"), 1.2),
        (("moetune_speedup", "h100"), 1.25),
        (("moetune_job_condition", "Ready", "True", "Tuned"), 1),
        (("moetune_job_condition", "Effective", "False", "BackendIgnoresFiles"), 1),
    }


def as_lua(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"[{json.dumps(k)}]={as_lua(v)}" for k, v in value.items()) + "}"
    return (
        "{" + ",".join(map(as_lua, value)) + "}" if isinstance(value, list) else json.dumps(value)
    )


@pytest.mark.parametrize(
    ("world", "generation", "health"),
    [
        (tuned_world, 1, "Healthy"),
        (tuned_world, 2, "Progressing"),
        (World, 1, "Progressing"),
        (lambda: World(nodes={}), 1, "Degraded"),
        (lambda: World(suspend=True), 1, "Suspended"),
        (None, 1, "Progressing"),
    ],
)
def test_argo_cd_gets_a_jobs_health(world, generation, health):
    checks = yaml.safe_load((ROOT / "examples" / "argocd" / "health.yaml").read_text())["data"]
    body = {"metadata": {"generation": generation}}
    body |= {"status": world().status.manifest()} if world else {}
    for script in checks.values():
        program = f"obj = {as_lua(body)}\nprint((function()\n{script}\nend)().status)"
        assert run("lua", "-", stdin=program).strip() == health
