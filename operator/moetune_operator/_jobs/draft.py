"""Holds a decision while its steps make it. Each may plan writes, and fill in the status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from moetune_operator._jobs.client import JobClient
from moetune_operator._jobs.observe.run_records import read_records
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.observe.traffic import Reading
from moetune_operator._kube.nodes import Node
from moetune_operator._resource.spec import Spec
from moetune_operator._servers.gpu_room import GpuRequest
from moetune_operator._tasks.requests import TaskRequests
from moetune_operator._tasks.state import TaskState


@dataclass(frozen=True)
class Observation:
    """What the controller has in memory. The job's own objects are the client's."""

    nodes: Mapping[str, Node]
    serving_pods: Sequence[ServingPod]
    traffic: Reading
    gpus: Mapping[str, GpuRequest]  # of all pods, by UID
    states: Mapping[str, TaskState]  # by task request, for those that have been answered
    now: datetime


class Draft:
    def __init__(self, client: JobClient, seen: Observation, spec: Spec) -> None:
        self.client, self.seen, self.spec = client, seen, spec
        self.job = job = client.job
        self.status, self.plan, self.settings = job.status, client.plan, client.services.settings
        requester = job.key, job.reference, job.generation
        self.requests = TaskRequests(*requester, seen.states, self.settings, spec.suspend)
        self.records = read_records(job, client.config_maps.values())
        self.runs = self.records.runs

    @property
    def is_same_work(self) -> bool:
        """Whether neither the spec nor the image has changed since the last status was written."""
        last = self.job.status
        return (last.observed_generation, last.image) == (self.job.generation, self.status.image)

    def update(self, **fields: object) -> None:
        self.status = self.status.model_copy(update=fields)
