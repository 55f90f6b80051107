"""What a job's reconcile observes, and the changes that it can decide on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from moetune_operator._jobs.run_records import Run
from moetune_operator._jobs.serving_pods import Server
from moetune_operator._kube.nodes import Node
from moetune_operator._kube.workloads import Workload
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import Manifest
from moetune_operator._runtime.actions import Action, Agenda, Delete
from moetune_operator._runtime.run_store import Stored
from moetune_operator._tasks.state import TaskState


@dataclass(frozen=True)
class Observation:
    job: TuningJob
    nodes: Mapping[str, Node]
    config_maps: Mapping[str, Manifest]
    states: Mapping[str, TaskState]  # by wish, for those that have been answered
    now: datetime
    servers: Sequence[Server] = ()
    # What earlier actions of this reconcile brought: faults by key, and runs by request.
    faults: Mapping[str, str] = field(default_factory=dict)
    stored: Mapping[str, Sequence[Stored]] = field(default_factory=dict)
    workloads: Mapping[Workload, Manifest | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Fetch(Action):
    workload: Workload


@dataclass(frozen=True)
class LookUp(Action):
    scopes: tuple[str, ...]
    request: str


@dataclass(frozen=True)
class Keep(Action):
    """Create a run's record."""

    record: Manifest
    reused: bool


@dataclass(frozen=True)
class Upload(Action):
    run: Run


@dataclass(frozen=True)
class Publish(Action):
    config_maps: list[Manifest]


@dataclass(frozen=True)
class Restart(Action):
    workload: Workload
    patch: Manifest


JobAction = Fetch | LookUp | Keep | Upload | Publish | Restart | Delete


def workload_of(
    seen: Observation, agenda: Agenda[JobAction], workload: Workload
) -> Manifest | str | None:
    """It, or what is wrong with it. None while it is being fetched."""
    if workload not in seen.workloads:
        fault = agenda.attempt(Fetch("read the {} {}".format(*workload), workload))
        return fault and f"cannot be read: {fault}"
    return seen.workloads[workload] or "does not exist"
