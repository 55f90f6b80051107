"""Defines what a job requests of a task, and the state that it gets back."""

from dataclasses import dataclass

from moetune._base.schema import digest
from moetune._records.result import Result
from moetune._records.task import PlanWork, TuneWork
from moetune_operator._resource.names import Key, Manifest
from moetune_operator._resource.status import Phase


@dataclass(frozen=True)
class JobTemplate:
    """Everything of a batch Job but its name and owners."""

    role: str
    work: PlanWork | TuneWork
    pod: Manifest
    labels: dict[str, str]
    annotations: dict[str, str]
    gpus: int = 0
    request: str = ""  # names the result in the bucket
    shared: bool = False

    @property
    def scheduling_hash(self) -> str:
        """A digest that is equal for pods that are scheduled and started alike."""
        return digest(self.pod, self.labels)


@dataclass(frozen=True)
class TaskRequest:
    tuning_job: Key
    task: Key
    # Changes with the job's generation, so that an edit gives a failed Job another try.
    id: str
    owner: Manifest  # the job, as an owner reference
    job_template: JobTemplate | None = None
    retain_job: str | None = None  # in place of a template: a Job to keep for its log
    wants_address: bool = False  # whether to tell where that Job's result was uploaded
    paused: bool = False
    allow_reuse: bool = False  # whether a run that ended before this request will do
    scopes: tuple[str, ...] = ()  # where in the bucket to look for one


@dataclass(frozen=True)
class TaskState:
    phase: Phase
    reason: str
    message: str
    percent: int = 0
    batch_job: str | None = None
    note: str = ""  # a problem that does not stop the work
    # Of a planning pod: its layers, the model's packed configs, and why it found no layers.
    output: str = ""
    model_files: str = ""
    cause: str = ""
    result: Result | None = None
    image_digest: str | None = None
    address: str | None = None
    uploading: bool = False
    reused: bool = False


STARTING = TaskState("Pending", "Starting", "Waiting for the pod to start.")
NOTHING_TO_TUNE = "NothingToTune"  # the reason of a task that succeeded without a result
SUCCEEDED = TaskState("Succeeded", "Succeeded", "", 100)
