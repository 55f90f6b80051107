"""What a reconcile observes, and the changes that it can decide on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from moetune._result import Result
from moetune_operator._devices import Node
from moetune_operator._job import TuningJob
from moetune_operator._names import Manifest
from moetune_operator._runs import Run


@dataclass(frozen=True)
class Observation:
    job: TuningJob
    nodes: Sequence[Node]
    batch_jobs: Sequence[Manifest]
    pods: Sequence[Manifest]
    config_maps: Mapping[str, Manifest]
    now: str
    # Why an action has just failed, by its key.
    faults: Mapping[str, str] = field(default_factory=dict)
    # What the bucket holds for each request that has just been looked up, the newest first.
    stored: Mapping[str, Sequence[Result]] = field(default_factory=dict)


@dataclass(frozen=True)
class LookUp:
    key: str
    request: str


@dataclass(frozen=True)
class Start:
    """Create a Job, with its report and its account."""

    key: str
    batch_job: Manifest


@dataclass(frozen=True)
class Keep:
    """Create a run's record."""

    key: str
    record: Manifest


@dataclass(frozen=True)
class Upload:
    key: str
    run: Run


@dataclass(frozen=True)
class Publish:
    key: str
    config_map: Manifest


@dataclass(frozen=True)
class Delete:
    key: str
    kind: str
    name: str


Action = LookUp | Start | Keep | Upload | Publish | Delete
