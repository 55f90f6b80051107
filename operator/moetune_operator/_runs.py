"""Results that the operator has accepted. Each is kept in a ConfigMap that no pod can write."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import ValidationError

from moetune._errors import MoetuneError
from moetune._pod.task import TuneWork
from moetune._result import Result
from moetune._schema import Record, digest, explain
from moetune._version import VERSION
from moetune_operator._job import TuningJob
from moetune_operator._names import ADDRESS_ANNOTATION, DEVICE_LABEL, Manifest, child_name
from moetune_operator._spec import Device, Spec

MAX_RESULT_KIB = 512
_KEY = "run.json"


class Run(Record):
    format_version: Literal[1] = 1
    device: str
    images: tuple[str, ...]  # the engine's image, then its aliases
    request: str
    generation: int
    result: Result
    reused: bool = False  # taken from the bucket

    def name(self, job: TuningJob) -> str:
        # The dot keeps it apart from every report's name, whatever a device is called.
        identity = (job.uid, self.device, self.request, *(["reused"] if self.reused else []))
        return child_name(job.name, "run", *identity) + ".run"


@dataclass(frozen=True)
class KeptRun:
    run: Run
    address: str | None  # in the bucket


def request_key(spec: Spec, device: Device, work: TuneWork) -> str:
    """All that a result depends on, as far as that is known without a GPU."""
    asked = (work.shapes, work.options, work.replay is not None)
    return digest(spec.engine.image, device.node_selector, asked, spec.pod.env, VERSION)


def validate(output: str, work: TuneWork) -> Result:
    """A pod runs the user's image, so what it reports may be anything."""
    if not output:
        raise MoetuneError("the pod ended without one")
    if len(output.encode(errors="replace")) > MAX_RESULT_KIB * 1024:
        raise MoetuneError(f"it is larger than {MAX_RESULT_KIB} KiB")
    try:
        result = Result.model_validate_json(output)
    except ValidationError as error:
        raise MoetuneError(explain(error)) from None
    if result.replay != (work.replay is not None):
        raise MoetuneError("it is a replay" if result.replay else "it hides that it is a replay")
    if (tuple(part.shape for part in result.shapes), result.options) != (work.shapes, work.options):
        raise MoetuneError("it is not for the shapes and options that were asked")
    return result


def first_usable(stored: Iterable[Result], work: TuneWork) -> Result | None:
    """Others may write to the bucket too, so its runs are checked as a pod's are."""
    for result in stored:
        with suppress(MoetuneError):
            return validate(result.model_dump_json(), work)
    return None


def build_record(job: TuningJob, run: Run) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": job.child(run.name(job), {DEVICE_LABEL: run.device}),
        "immutable": True,
        "data": {_KEY: run.model_dump_json()},
    }


def read_record(job: TuningJob, config_map: Manifest) -> KeptRun | None:
    """By its name, the one part of a report that its pod cannot make look like a record's."""
    try:
        run = Run.model_validate_json(config_map.get("data", {}).get(_KEY, ""))
    except ValidationError:
        return None
    metadata = config_map["metadata"]
    if metadata["name"] != run.name(job):
        return None
    return KeptRun(run, metadata.get("annotations", {}).get(ADDRESS_ANNOTATION))
