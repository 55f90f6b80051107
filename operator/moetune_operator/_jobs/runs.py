"""Results that a job has accepted. Each is kept in a ConfigMap that no pod can write."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from pydantic import Field, ValidationError

from moetune._cluster_names import RUN_KEY, RUN_SUFFIX
from moetune._result import Result
from moetune._schema import Record
from moetune_operator._job import TuningJob
from moetune_operator._names import ADDRESS_ANNOTATION, DEVICE_LABEL, Manifest, child_name


class Run(Record):
    format_version: Literal[1] = 1
    device: str
    images: tuple[str, ...] = Field(min_length=1)  # the engine's image, then its aliases
    request: str
    generation: int
    result: Result
    reused: bool = False  # it had ended before this job asked
    serial: int = 0  # the order in which the job accepted its runs
    retune: str | None = None  # the spec's, at the time
    image_digest: str | None = None
    job: str | None = None
    shared: bool = False  # that Job is in the operator's namespace

    def name(self, job: TuningJob) -> str:
        identity: list[object] = [job.uid, self.device, self.request]
        identity += ["reused"] * self.reused + [self.serial] * bool(self.serial)
        # The dot keeps it apart from every report's name, whatever a device is called.
        return child_name(job.name, "run", *identity) + RUN_SUFFIX

    @cached_property
    def id(self) -> str:
        return self.result.run

    @cached_property
    def files(self) -> dict[str, str]:
        return self.result.files()


@dataclass(frozen=True)
class KeptRun:
    run: Run
    address: str | None  # in the bucket


def build_record(job: TuningJob, run: Run, address: str | None) -> Manifest:
    metadata = job.child(run.name(job), {DEVICE_LABEL: run.device})
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata | {"annotations": {ADDRESS_ANNOTATION: address} if address else {}},
        "immutable": True,
        "data": {RUN_KEY: run.model_dump_json()},
    }


def read_records(job: TuningJob, config_maps: Iterable[Manifest]) -> list[KeptRun]:
    """The newest first. By name, the one part of a report that its pod cannot forge."""
    found = []
    for body in config_maps:
        run, metadata = _parse(body.get("data", {}).get(RUN_KEY, "")), body["metadata"]
        if run and metadata["name"] == run.name(job):
            found.append(KeptRun(run, metadata.get("annotations", {}).get(ADDRESS_ANNOTATION)))
    return sorted(found, key=lambda k: (-k.run.serial, -k.run.generation, k.run.device))


@lru_cache(maxsize=48)  # A reconcile reads the same records in each pass.
def _parse(text: str) -> Run | None:
    try:
        return Run.model_validate_json(text)
    except ValidationError:
        return None
