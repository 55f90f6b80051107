"""Records the timings of tuned Triton and the other backends, and derives advice from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Annotated, Self

from pydantic import Field, model_validator

from moetune._base.schema import Record
from moetune._kernel.candidate import TRITON
from moetune._kernel.setup import AUTOTUNER_FAILED
from moetune._records.config_checks import Count, Microseconds
from moetune._records.options import BackendName
from moetune._records.traffic import Traffic

MAX_REASON = 400
MIN_FLAG_SPEEDUP = 1.02  # on the mean, to be worth a change of backend
_MIN_LEAD, _NOTICEABLE_US = 1.01, 1  # A GPU's events resolve half a microsecond.
Reason = Annotated[str, Field(max_length=MAX_REASON)]
_Times = Annotated[dict[Count, Microseconds], Field(min_length=1, max_length=64)]


class DefaultBackend(Record):
    """How the server's own backend, which is not Triton, compares with tuned Triton."""

    backend: Reason  # the engine's name for it
    name: BackendName | None = None  # its --moe-backend
    # By token count: its time over tuned Triton's.
    time_ratios: dict[Count, Annotated[float, Field(ge=1e-4, le=1e4)]] = Field(
        default_factory=dict, max_length=64
    )
    problem: Reason = ""  # why it has no times


class Permutes(Record):
    """Microseconds to sort tokens by expert, and to put them back."""

    triton_permute: Microseconds
    cuda_permute: Microseconds
    triton_unpermute: Microseconds
    cuda_unpermute: Microseconds


class BackendComparison(Record):
    # By --moe-backend, and then by token count. Triton's are with the tuned files.
    times: Annotated[dict[BackendName, _Times], Field(max_length=64)]
    not_run: Annotated[dict[BackendName, Reason], Field(max_length=64)]
    permutes: Annotated[dict[Count, Permutes], Field(max_length=64)]
    permutes_not_run: Reason | None = None

    @model_validator(mode="after")
    def _can_be_compared(self) -> Self:
        if any(each.keys() != self.times.get(TRITON, {}).keys() for each in self.times.values()):
            raise ValueError("a backend was not timed at Triton's token counts")
        if TRITON not in self.times:
            raise ValueError("Triton was not timed")
        return self

    @property
    def leads(self) -> dict[int, str]:
        """The token counts at which the fastest backend changes, each with the new one."""
        return leads(self.times)

    @property
    def below_their_best(self) -> list[str]:
        """The backends that might be the fastest, had their autotuner worked."""
        return [name for name, why in self.not_run.items() if why.startswith(AUTOTUNER_FAILED)]


@dataclass(frozen=True)
class Advice:
    backend: str
    speedup: float  # over tuned Triton, weighted by the traffic
    runner_up: tuple[str, float] | None  # with its own such speed-up

    @property
    def flag(self) -> str:
        return f"--moe-backend {self.backend}"

    def __str__(self) -> str:
        if self.backend != TRITON:
            why = f"{self.speedup:.2f}x as fast as tuned Triton"
        elif self.runner_up:
            why = "the best other, {}, is {:.2f}x as fast".format(*self.runner_up)
        else:
            why = "no other could be run"
        return f"Recommended: {self.flag} ({why})."


def advise(
    shapes: Sequence[BackendComparison], traffic: Traffic | None = None, own: str | None = None
) -> Advice | None:
    """Recommend a backend, unless one could not show its best. `own` is the server's.

    One flag serves all layers, so the backend must have run on every shape.
    """
    if any(each.below_their_best for each in shapes):
        return None
    gain = (traffic or Traffic()).gain
    speedups = {
        name: geometric_mean(gain(each.times[TRITON], each.times[name]) for each in shapes)
        for name in shapes[0].times
        if all(name in each.times for each in shapes)
    }
    best, current = max(speedups, key=speedups.__getitem__), own if own in speedups else TRITON
    best = best if speedups[best] >= speedups[str(current)] * MIN_FLAG_SPEEDUP else str(current)
    if best != TRITON:
        return Advice(best, speedups[best], None)
    others = (item for item in speedups.items() if item[0] != TRITON)
    return Advice(TRITON, 1, max(others, key=lambda item: item[1], default=None))


def leads(times: Mapping[str, Mapping[int, float]]) -> dict[int, str]:
    """Return the token counts at which the fastest backend changes, each with the new one.

    A backend counts as the fastest until it is clearly beaten. The first of `times` starts as that.
    """
    changes: dict[int, str] = {}
    current = next(iter(times))
    for count in sorted(times[current]):
        fastest = min(times, key=lambda name: times[name][count])
        best = times[fastest][count]
        beaten = times[current][count] >= max(best * _MIN_LEAD, best + _NOTICEABLE_US)
        if beaten or not changes:
            changes[count] = current = fastest if beaten else current
    return changes


def leads_text(changes: Mapping[int, str]) -> str:
    (_, first), *others = changes.items()
    later = "".join(f", {name} from {count} tokens" for count, name in others)
    return f"{first} leads{' at first' if others else ' throughout'}{later}"
