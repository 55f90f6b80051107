"""Reads and writes run records: the ConfigMaps, which no pod can write, of accepted results."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from pydantic import Field, ValidationError

from moetune._base.cluster_names import RUN_KEY, RUN_SUFFIX
from moetune._base.schema import Record, explain
from moetune._plugin import source_digest
from moetune._records.result import Result
from moetune._records.table import FORMAT_1_SOURCE
from moetune_operator._kube.client import new_object
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import ADDRESS_ANNOTATION, DEVICE_LABEL, Manifest, child_name


def plugins() -> tuple[str, str]:
    """Return the sources whose tables our plugin serves: its own, and that of format 1."""
    return source_digest(), FORMAT_1_SOURCE


class Run(Record):
    format_version: Literal[1] = 1
    device: str
    images: tuple[str, ...] = Field(min_length=1)  # the engine's image, then its aliases
    request: str
    generation: int
    result: Result
    reused: bool = False  # whether it had ended before this job asked for it
    serial: int = 0  # the order in which the job accepted its runs
    retune: str | None = None  # the value of spec.retune at the time
    image_digest: str | None = None
    job: str | None = None
    shared: bool = False  # whether that Job is in the operator's namespace

    # The `set_up_of` each server that the whole engine was timed for.
    servers: tuple[str, ...] = ()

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


def build_record(job: TuningJob, run: Run, address: str | None) -> Manifest:
    metadata = job.child(run.name(job), {DEVICE_LABEL: run.device})
    metadata["annotations"] = {ADDRESS_ANNOTATION: address} if address else {}
    return new_object("ConfigMap", metadata, immutable=True, data={RUN_KEY: run.model_dump_json()})


@dataclass(frozen=True)
class Records:
    runs: list[Run]  # the newest first
    unreadable: dict[str, str]  # by ConfigMap name: why. Such a record is never deleted.

    @property
    def remark(self) -> str:
        first = sorted(self.unreadable.items())[:1]
        return "".join(
            f"The run record {n} cannot be read, and is kept: {w[:80]}." for n, w in first
        )


def read_records(job: TuningJob, config_maps: Iterable[Manifest]) -> Records:
    """Read a job's run records. They are recognised by name, which a pod cannot forge."""
    records = Records([], {})
    for body in config_maps:
        if not (name := body["metadata"]["name"]).endswith(RUN_SUFFIX):
            continue
        text = body.get("data", {}).get(RUN_KEY, "")
        run, problem = (_parse_cached if len(text) < _MAX_CACHED else _parse)(text)
        if run is None or name != run.name(job):
            records.unreadable[name] = problem or "its name does not match its content"
        else:
            records.runs.append(run)
    records.runs.sort(key=lambda run: (-run.serial, -run.generation, run.device))
    return records


def _parse(text: str) -> tuple[Run | None, str]:
    """Return the run, or why it cannot be read."""
    try:
        return Run.from_json(text), ""
    except ValidationError as error:
        return None, explain(error)


_MAX_CACHED = 2**16  # characters. Larger records are rare, and would fill the memory.
_parse_cached = lru_cache(maxsize=48)(_parse)  # A reconcile reads the same records in each pass.
