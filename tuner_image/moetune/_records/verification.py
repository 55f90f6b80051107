"""Records how the whole engine ran as the server has it, and as moetune would run it."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Annotated, Literal

from pydantic import Field

from moetune._base.schema import Record
from moetune._records.backend_comparison import Reason
from moetune._records.config_checks import Count
from moetune._records.options import BackendName
from moetune._records.traffic import Traffic

DECODE_BATCHES, PREFILL_TOKENS = (1, 16, 128), (512, 4096)
MAX_VERIFICATIONS = 48  # 8 layouts, 3 kinds of traffic, and with or without the decode kernel
# Of the difference that the experts make to the logits. Wrong experts give 1 or more.
MAX_OUTPUT_ERROR = 0.5
Verdict = Literal["faster", "slower", "within noise"]
_Milliseconds = Annotated[float, Field(ge=1e-4, le=1e9)]


class Step(Record):
    phase: Literal["decode", "prefill"]
    size: Count  # the batch, or the prompt's length
    before_ms: _Milliseconds
    after_ms: _Milliseconds
    verdict: Verdict


class Scope(Record):
    """What of the server was left out, so that it could run here."""

    absent_ranks: Annotated[int, Field(ge=0, le=2**16)] = 0
    layers: tuple[Count, Count] | None = None  # that ran, and that the model has
    replaced_all_to_all: bool = False

    def __str__(self) -> str:
        notes = []
        if self.absent_ranks:
            notes.append(
                f"One rank of {self.absent_ranks + 1} ran, without communication, "
                "so a real server gains less."
            )
        if self.replaced_all_to_all:
            notes.append("vLLM's default all-to-all backend stood in for the server's.")
        if self.layers:
            notes.append("{} of the model's {} layers ran.".format(*self.layers))
        return " ".join(notes)


class Verification(Record):
    """One set-up of one layout of the server, against that layout as it is."""

    flags: Annotated[tuple[Reason, ...], Field(max_length=64)] = ()  # the layout's own
    backend: BackendName | None = None  # the --moe-backend that was added
    decode_kernel: bool = Field(default=False, exclude_if=lambda value: not value)
    # With the decode kernel: where the engine is installed, and so where its plugin belongs.
    site_packages: Reason = Field(default="", exclude_if=lambda value: not value)
    scope: Scope = Scope()
    steps: Annotated[tuple[Step, ...], Field(max_length=16)] = ()
    output_error: Annotated[float, Field(ge=0)] | None = None
    problem: Reason = ""  # why there are no steps

    def gain(self, traffic: Traffic, *, beyond_noise: bool = False) -> float:
        """Return the speed-up of a step. With `beyond_noise`, only clear differences count."""
        before = {step.size: step.before_ms for step in self.steps}
        after = {
            step.size: step.before_ms
            if beyond_noise and step.verdict == "within noise"
            else step.after_ms
            for step in self.steps
        }
        return traffic.model_copy(update={"ranks": 1}).gain(before, after)

    def harm(self, traffic: Traffic) -> str | None:
        """Return what it shows against the set-up, if anything."""
        if self.output_error is not None and self.output_error > MAX_OUTPUT_ERROR:
            return "the whole engine gave other outputs with it"
        is_slower = self.steps and self.gain(traffic, beyond_noise=True) < 1
        return "the whole engine was slower with it" if is_slower else None

    def doubt(self, traffic: Traffic) -> str | None:
        """Return why it does not prove the set-up, or None if it does."""
        if not self.steps:
            return f"the whole engine could not be timed: {self.problem.rstrip('.')}"
        if harm := self.harm(traffic):
            return harm
        if self.output_error is None:
            return "the whole engine's outputs could not be compared"
        if self.scope.replaced_all_to_all:
            return "it could not be tried with the server's all-to-all backend"
        is_faster = self.gain(traffic, beyond_noise=True) > 1
        return None if is_faster else "the whole engine was not clearly faster with it"


def step_gain(verifications: Sequence[Verification], traffic: Traffic) -> float | None:
    """Return the mean speed-up of a step over these layouts, if all were timed."""
    if not (verifications and all(each.steps for each in verifications)):
        return None
    return geometric_mean(each.gain(traffic) for each in verifications)
