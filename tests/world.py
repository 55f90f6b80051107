"""Simulates one job and its tasks in memory, by applying what both `decide` functions return."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count
from unittest.mock import patch

from moetune._cli import task
from moetune._planning.source import Description
from moetune._records.server import Planning
from moetune_operator._jobs import actions
from moetune_operator._jobs.decide import decide
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.nodes import Node
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import TASK_LABEL
from moetune_operator._resource.status import Status, timestamp
from moetune_operator._runtime.actions import Delete
from moetune_operator._runtime.settings import Settings
from moetune_operator._servers.log_facts import LogFacts
from moetune_operator._tasks import decide as tasks
from moetune_operator._tasks.attempt import read_attempt
from tests.samples import result, tuning_job, work_of

PRODUCT, NVIDIA = "nvidia.com/gpu.product", "nvidia.com/gpu"
UNMOUNTED = {"mounted_from": None}
SERVER = {"metadata": {"name": "server"}}
SUFFIXES = map("{:05x}".format, count())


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
        self.task_requests, self.states, self.tried, self.withdrawals = [], {}, set(), {}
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
        workloads = {("Deployment", (self.workload or SERVER)["metadata"]["name"]): self.workload}
        workloads |= {("ConfigMap", k): {"data": v} for k, v in self.users_config_maps.items()}
        seen = actions.Observation(
            job, self.nodes, self.config_maps, self.states, self.now, servers, workloads=workloads
        )
        known = {"traffic": self.traffic, "applied": self.tried, "withdrawals": self.withdrawals}
        decision = decide(replace(seen, **known), self.settings)
        for action in decision.actions:
            if isinstance(action, Delete):
                del self.config_maps[action.name]
            elif isinstance(action, actions.TryPlugin):
                self.tried.add(action.key)
            elif isinstance(action, actions.Withdraw):
                self.withdrawals[action.name] = action.withdrawal
            else:
                bodies = (
                    [action.record] if isinstance(action, actions.SaveRun) else action.config_maps
                )
                self.config_maps |= {body["metadata"]["name"]: body for body in bodies}
        if decision.actions:
            return True
        before = self.task_requests, self.status
        self.task_requests, self.status = decision.task_requests, decision.status or self.status
        return before != (self.task_requests, self.status)

    def _step_tasks(self):
        made = {body["metadata"]["labels"][TASK_LABEL] for body in self.jobs.values()}
        made |= {body["metadata"]["labels"][TASK_LABEL] for body in self.reports.values()}
        states, acted = {}, False
        for key in made | {each.task[1] for each in self.task_requests}:
            seen = self._observe(key)
            while (decision := tasks.decide(seen, self.settings)).actions:
                for action in decision.actions:
                    self._apply(action)
                    acted |= not isinstance(action, tasks.RequestAdmission)
                seen = replace(self._observe(key), admission=tasks.Admission(self.granted))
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
        own, suffix = ("default", key), next(SUFFIXES)
        return tasks.Observation(
            own, task_requests, attempts, reports, self.now, suffix, True, self.contended
        )

    def _apply(self, action):
        match action:
            case tasks.Start(report=report, batch_job=body):
                body["metadata"]["creationTimestamp"] = timestamp(self.now)
                name = body["metadata"]["name"]
                self.jobs[name], self.reports[name] = body, report
            case tasks.AddRequesters(name=name, annotation=annotation):
                self.jobs[name]["metadata"]["annotations"] = annotation.annotations
            case Delete(kind="Job", name=name):
                del self.jobs[name]
                self.pods = []
            case Delete(name=name):
                del self.reports[name]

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
