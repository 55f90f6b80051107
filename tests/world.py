"""Simulates one job and its tasks in memory, by applying the writes that their decisions plan."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count
from unittest.mock import Mock, patch

from moetune._cli import task
from moetune._planning.source import Description
from moetune._records.server import Planning
from moetune_operator._jobs.client import JobClient
from moetune_operator._jobs.decide import decide
from moetune_operator._jobs.draft import Observation
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.nodes import Node
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import TASK_LABEL
from moetune_operator._resource.status import Status, timestamp
from moetune_operator._runtime.actions import ActionPlan
from moetune_operator._runtime.settings import Settings
from moetune_operator._servers.log_facts import LogFacts
from moetune_operator._tasks import client as tasks
from moetune_operator._tasks.attempt import read_attempt
from moetune_operator._tasks.decide import Decision
from moetune_operator._tasks.manifests import build_report
from moetune_operator._tasks.services import Services
from tests.samples import result, tuning_job, work_of

PRODUCT, NVIDIA = "nvidia.com/gpu.product", "nvidia.com/gpu"
UNMOUNTED = {"mounted_from": None}
SUFFIXES = map("{:05x}".format, count())


class JobApi:
    """What a job's client finds in the API server. No pod is there, and each dry run passes."""

    def __init__(self, world):
        self._world = world

    def get(self, kind, namespace, name):
        if kind == "ConfigMap" and name in self._world.users_config_maps:
            return {"data": self._world.users_config_maps[name]}
        return self._world.workload if kind == "Deployment" else None

    def create(self, body, dry_run=""):
        return body

    def delete(self, kind, namespace, name):
        assert kind == "ConfigMap"


class TaskClient:
    """Makes a task's writes in the world."""

    blocker = None

    def __init__(self, world, task):
        self._world, self.task = world, task
        queue = Mock(ask=lambda *_: world.granted, blocker=lambda _: None)
        self.services = Mock(settings=world.settings, api=self, gpu_queue=queue)

    def start(self, body, checkpoint):
        body["metadata"]["creationTimestamp"] = timestamp(self._world.now)
        name = body["metadata"]["name"]
        self._world.jobs[name], self._world.reports[name] = body, build_report(body, checkpoint)

    def annotate(self, name, annotation, owners):
        self._world.jobs[name]["metadata"]["annotations"] = annotation.annotations

    def delete(self, kind, namespace, name):
        del (self._world.jobs if kind == "Job" else self._world.reports)[name]
        self._world.pods = [] if kind == "Job" else self._world.pods


class World:
    name, uid = "qwen3", "uid"

    def __init__(self, settings=None, nodes=None, workload=None, **spec):
        self.workload, self.logs = workload, {}  # The logs are by the pod's name.
        self.users_config_maps = {}  # their data, by name
        self.spec, self.generation, self.status = tuning_job(**spec)["spec"], 1, Status()
        self.settings, self.now = settings or Settings(), datetime.now(UTC)
        self.nodes = {"a": Node({PRODUCT: "H100"}, NVIDIA)} if nodes is None else nodes
        self.jobs, self.reports, self.config_maps = {}, {}, {}
        self.pods, self.events, self.servers = [], [], []
        self.task_requests, self.states, self.withdrawals = [], {}, {}
        self.contended, self.granted, self.traffic = False, True, None
        self.settle()

    def settle(self):
        for _ in range(30):
            if not (self._step_job() | self._step_tasks()):
                return
        raise AssertionError("It does not come to rest.")

    def _step_job(self):
        job = TuningJob(self.name, "default", self.uid, self.generation, self.spec, self.status)
        servers = [
            replace(pod, log=LogFacts.of(self.logs[pod.name]) if pod.name in self.logs else None)
            for pod in (ServingPod.of(each, self.users_config_maps.get) for each in self.servers)
        ]
        client = JobClient(job, Services(JobApi(self), self.settings, print, print))
        client.config_maps, client.withdrawals = self.config_maps, self.withdrawals
        client._create_or_restore = lambda body: body
        seen = Observation(self.nodes, servers, self.traffic, {}, self.states, self.now)
        decision = decide(client, seen)
        if client.plan.writes:
            client.plan.apply()
            assert not client.plan.errors
            return True
        before = self.task_requests, self.status
        self.task_requests, self.status = decision.task_requests, decision.status or self.status
        return before != (self.task_requests, self.status)

    def _step_tasks(self):
        made = {body["metadata"]["labels"][TASK_LABEL] for body in self.jobs.values()}
        made |= {body["metadata"]["labels"][TASK_LABEL] for body in self.reports.values()}
        states, acted = {}, False
        for key in made | {each.task[1] for each in self.task_requests}:
            client, plan = TaskClient(self, ("default", key)), ActionPlan(("default", key))
            while (decision := Decision(client, self._observe(key), plan)) and plan.writes:
                plan.apply()
                acted = True
            states |= decision.states
        before, self.states = self.states, states
        return acted or before != states

    def _observe(self, key):
        def labelled(objects):
            return {n: b for n, b in objects.items() if b["metadata"]["labels"][TASK_LABEL] == key}

        reports = {name: body["data"] for name, body in labelled(self.reports).items()}
        attempts = [
            read_attempt(body, self.pods, self.events, reports.get(name, {}))
            for name, body in labelled(self.jobs).items()
        ]
        task_requests = [each for each in self.task_requests if each.task[1] == key]
        known = task_requests, attempts, reports, self.now
        return tasks.Observation(*known, next(SUFFIXES), True, self.contended)

    def edit(self, **spec):
        self.spec, self.generation = self.spec | spec, self.generation + 1
        self.settle()

    def wait(self, **span):
        self.now += timedelta(**span)
        self.settle()

    @property
    def job(self):
        (body,) = [body for body in self.jobs.values() if "status" not in body]
        return body

    @property
    def pod(self):
        return self.job["spec"]["template"]["spec"]

    @property
    def report(self):
        return self.reports[self.job["metadata"]["name"]]["data"]

    @property
    def is_tuning(self):
        return any("status" not in body for body in self.jobs.values())

    def end(self, outcome="Complete", reason="PodFailurePolicy", **report):
        self.report.update(report)
        ended = {"status": "True", "reason": reason, "lastTransitionTime": timestamp(self.now)}
        self.job["status"] = {"conditions": [ended | {"type": outcome}]}
        self.settle()

    def read_models(self, configs):
        """End each planning Job as its pod would. `configs` are by the model's name or path."""
        for name, body in list(self.jobs.items()):
            if "status" not in body and (work := work_of(body["spec"]["template"])).kind == "plan":
                with patch.object(task, "describe", lambda model, _: Description(configs[model])):
                    self.reports[name]["data"] |= task._plan(work.model_copy(update=UNMOUNTED))
                body["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
        self.settle()

    @property
    def work(self):
        return work_of(self.job["spec"]["template"])

    def succeed(self, shapes=None, **how):
        """With `shapes`, the result is as if the engine had named them."""
        done = result(shapes or self.work.shapes, options=self.work.options, **how)
        done = done.model_copy(update={"planning": Planning(source="engine")} if shapes else {})
        self.end(output=done.model_dump_json())
        return done

    def show_pod(self, status):
        self.pods = [{"metadata": {"creationTimestamp": timestamp(self.now)}, "status": status}]
        self.settle()

    def condition(self, kind):
        found = self.status.condition(kind)
        return found.status, found.reason

    def served(self):
        """Each image's files."""
        data = self.config_maps[f"{self.name}-moetune"]["data"]
        return {m.images[0]: {f.name: data[f.key] for f in m.files} for m in self.status.mounts}
