"""Defines the task that the operator gives a pod, and the report that the pod writes back."""

from collections.abc import Mapping
from itertools import count, takewhile
from typing import Annotated, Literal, Self

from pydantic import Field, TypeAdapter

from moetune._base.schema import Record
from moetune._kernel.layer import Layer
from moetune._kernel.serving import Overrides
from moetune._kernel.shape import Shape
from moetune._records.options import Options
from moetune._records.server import LayerFlags, ServerWork

TASK_VARIABLE = "MOETUNE_TASK"
_VARIABLE_BYTES = 120_000  # Linux starts no program that has a variable of over 128 KiB.
# The keys of the report, a ConfigMap that only this pod and the operator may write.
PROGRESS, ERROR, OUTPUT, CHECKPOINT = "progress", "error", "output", "checkpoint"
SKIPPED = "skipped"  # in place of the output: why there is nothing to tune on this GPU

CAUSE = "cause"  # beside that, in a plan's report: the name of the error's class
MODEL_FILES = "files"  # beside a plan's output: the model's configs, packed
LAYERS = TypeAdapter[list[Layer]](Annotated[list[Layer], Field(max_length=16, fail_fast=True)])


class PlanWork(Record):
    """Read a model's configs and layers. The output is `LAYERS`. If empty, `SKIPPED` says why."""

    kind: Literal["plan"] = "plan"
    model: str
    revision: str | None = None
    overrides: Overrides = Overrides()
    # Set where the model is a mounted file, and not a hub name: what to call it in messages.
    mounted_from: str | None = None
    # More certificate authorities to trust, for a mirror or proxy: as PEM, or a mounted file.
    authorities: str = ""
    authorities_file: str | None = None
    flags: LayerFlags = LayerFlags()


class Recordings(Record):
    """Replay the files in `folder` whose names start with `device` and a dot."""

    folder: str
    device: str


class TuneWork(Record):
    """Tune shapes on this pod's GPUs. The output is a `Result`."""

    kind: Literal["tune"] = "tune"
    shapes: tuple[Shape, ...]
    options: Options
    replay: Recordings | None = None
    # A mounted model, whose exported results are reused.
    model_folder: str | None = None
    server: ServerWork | None = None  # With this, `shapes` is only an estimate.


class Task(Record):
    namespace: str
    report: str
    work: Annotated[PlanWork | TuneWork, Field(discriminator="kind")]

    def variables(self) -> dict[str, str]:
        """Return the task as environment variables: one, or several if it is long."""
        # Kubernetes would expand $(NAME) in a user's text.
        text = self.model_dump_json(ensure_ascii=True).replace("$", r"\u0024")
        starts = range(0, len(text), _VARIABLE_BYTES)
        return {_variable(n): text[start:][:_VARIABLE_BYTES] for n, start in enumerate(starts)}

    @classmethod
    def from_variables(cls, env: Mapping[str, str]) -> Self:
        names = takewhile(env.__contains__, map(_variable, count()))
        return cls.from_json("".join(env[name] for name in names))


def _variable(index: int) -> str:
    return f"{TASK_VARIABLE}_{index}" if index else TASK_VARIABLE
