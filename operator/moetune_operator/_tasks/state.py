"""What a job asks of a task, and what it hears back."""

from dataclasses import dataclass

from moetune._base.schema import digest
from moetune._records.result import Result
from moetune._records.task import PlanWork, TuneWork
from moetune_operator._resource.names import Key, Manifest
from moetune_operator._resource.status import Phase


@dataclass(frozen=True)
class Blueprint:
    """A Job before it has a name."""

    role: str
    work: PlanWork | TuneWork
    pod: Manifest
    labels: dict[str, str]
    annotations: dict[str, str]
    gpus: int = 0
    request: str = ""  # names the result in the bucket
    shared: bool = False

    @property
    def lane(self) -> str:
        """Pods that agree in this are scheduled and started alike, whatever their work."""
        return digest(self.pod, self.labels)


@dataclass(frozen=True)
class Wish:
    job: Key
    task: Key
    # Changes with the job's generation, so that an edit gives a failed Job another try.
    id: str
    owner: Manifest  # the job, as an owner reference
    blueprint: Blueprint | None = None
    keeps: str | None = None  # in place of a blueprint: a Job that is only to stay, for its log
    paused: bool = False
    takes_old: bool = False  # whether a run that ended before this wish will do
    scopes: tuple[str, ...] = ()  # where in the bucket to look for one


@dataclass(frozen=True)
class TaskState:
    phase: Phase
    reason: str
    message: str
    percent: int = 0
    job: str | None = None
    note: str = ""  # something amiss that does not stop the work
    output: str = ""  # a plan's
    result: Result | None = None
    image_digest: str | None = None
    address: str | None = None
    reused: bool = False


STARTING = TaskState("Pending", "Starting", "Waiting for the pod to start.")
SUCCEEDED = TaskState("Succeeded", "Succeeded", "", 100)
