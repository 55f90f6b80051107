"""Records how the whole engine ran as the server has it, and as moetune would run it."""

import re
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Annotated, Literal

from pydantic import Field

from moetune._base.schema import Record
from moetune._records.backend_comparison import Reason
from moetune._records.config_checks import Count
from moetune._records.traffic import Traffic

DECODE_BATCHES, PREFILL_TOKENS, CONTEXT = (1, 16, 128), (512, 4096), 2048
MAX_OUTPUT_ERROR = 0.13  # of the worst expert in a MoE layer, relative to one token's output
MIN_DIFFERENCE = 0.01  # between two times of a step
Phase = Literal["decode", "prefill"]
Clock = Literal["GPU", "wall"]
Verdict = Literal["faster", "slower", "within noise"]
_Milliseconds = Annotated[float, Field(ge=1e-4, le=1e9)]
# A pod's report names this folder, and it becomes a mount's path.
_SITE_PACKAGES = re.compile(r"(/\w[-\w.+]*|/\.\w[-\w.]*)+/(site|dist)-packages", re.ASCII)


class Step(Record):
    phase: Phase
    size: Count  # the batch, or the prompt's length
    context: Count | None = None  # the tokens that each decoding sequence already had
    clock: Clock = "wall"  # of both times and the verdict
    before_ms: _Milliseconds
    after_ms: _Milliseconds
    verdict: Verdict
    host_ms: _Milliseconds | None = None  # on the wall clock, if the host bounds the step

    @property
    def outcome(self) -> Verdict:
        """The verdict, if the times bear it out. Release 0.2 took the two from different clocks."""
        low, high = self.before_ms, self.after_ms
        low, high = (low, high) if self.verdict == "slower" else (high, low)
        return self.verdict if high >= low * (1 + MIN_DIFFERENCE) else "within noise"

    @property
    def title(self) -> str:
        return f"{self.phase} {self.size}" + (f" after {self.context} tokens" * bool(self.context))

    @property
    def note(self) -> str:
        if self.host_ms is None:
            return ""
        if self.clock == "wall":
            return "the host bounds this step, and these are its times"
        return f"the host bounds this step, at {self.host_ms:.1f} ms"


class Scope(Record):
    """What of the server was left out, so that it could run here."""

    absent_ranks: Annotated[int, Field(ge=0, le=2**16)] = 0
    layers: tuple[Count, Count] | None = None  # that ran, and that the model has
    replaced_all_to_all: bool = False
    left_out: Annotated[tuple[Reason, ...], Field(max_length=32)] = ()  # flags, or the draft model
    no_drafts: bool = False  # Its speculation looks for repeats, and random tokens have none.
    batch_limit: Count | None = None  # to which larger batches were cut

    @property
    def doubt(self) -> str | None:
        """Why an engine without these parts cannot stand for the server, if it cannot."""
        if self.replaced_all_to_all:
            return "it cannot be tried with the server's all-to-all backend"
        return f"it cannot be tried with {self.left_out[0]}" if self.left_out else None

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
        if self.left_out:
            notes.append(f"Left out, since they could not be read: {', '.join(self.left_out)}.")
        if self.no_drafts:
            notes.append("Speculation proposed next to nothing, since the tokens were random.")
        if self.batch_limit:
            notes.append(f"Batches were cut to {self.batch_limit}, to fit the KV cache.")
        return " ".join(notes)


class Verification(Record):
    """A set-up on one layout of the server, against that layout as it is."""

    flags: Annotated[tuple[Reason, ...], Field(max_length=64)] = ()  # the layout's own
    # With the plugin: where the engine is installed, and so where the plugin belongs.
    site_packages: Reason = ""
    scope: Scope = Scope()
    steps: Annotated[tuple[Step, ...], Field(max_length=16)] = ()
    output_error: Annotated[float, Field(ge=0)] | None = None
    output_limit: Annotated[float, Field(gt=0, le=0.5)] = 0.5  # as of release 0.2, for its logits
    problem: Reason = ""  # why there are no steps

    def gain(self, traffic: Traffic, *, beyond_noise: bool = False) -> float:
        """Return the speed-up of a step. With `beyond_noise`, only clear differences count."""
        before = {step.size: step.before_ms for step in self.steps}
        after = {
            step.size: step.before_ms
            if beyond_noise and step.outcome == "within noise"
            else step.after_ms
            for step in self.steps
        }
        return traffic.model_copy(update={"ranks": 1}).gain(before, after)

    def harm(self, traffic: Traffic) -> str | None:
        """Return what it shows against the set-up, if anything."""
        if self.output_error is not None and self.output_error > self.output_limit:
            return "the whole engine gave other outputs with it"
        is_slower = self.steps and self.gain(traffic, beyond_noise=True) < 1
        return "the whole engine was slower with it" if is_slower else None

    def doubt(self, traffic: Traffic) -> str | None:
        """Return why it does not prove the set-up, or None if it does."""
        if not self.steps:
            return f"the whole engine was not timed: {self.problem.rstrip('.')}"
        if harm := self.harm(traffic):
            return harm
        if self.output_error is None:
            return "the whole engine's outputs could not be compared"
        if self.scope.doubt:
            return self.scope.doubt
        is_faster = self.gain(traffic, beyond_noise=True) > 1
        return None if is_faster else "the whole engine was not clearly faster with it"


def why_no_room_for_plugin(site_packages: str) -> str | None:
    """Return why the plugin cannot be mounted beside an engine in this folder, if it cannot."""
    is_plain = _SITE_PACKAGES.fullmatch(site_packages)
    return None if is_plain else "vLLM is not installed in a site-packages folder"


def step_gain(verifications: Sequence[Verification], traffic: Traffic) -> float | None:
    """Return the mean speed-up of a step over these layouts, if all were timed."""
    if not (verifications and all(each.steps for each in verifications)):
        return None
    return geometric_mean(each.gain(traffic) for each in verifications)
