"""Records the timings of tuned Triton and the other backends, and derives advice from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Annotated, Self

from pydantic import Field, model_validator

from moetune._base.schema import Record
from moetune._records.config_checks import Count, Microseconds
from moetune._records.options import BackendName

TRITON = "triton"
MAX_REASON = 400
_MIN_SPEEDUP = 1.02  # on the mean
_MIN_LEAD, _NOTICEABLE_US = 1.01, 1  # A GPU's events resolve half a microsecond.
_Reason = Annotated[str, Field(max_length=MAX_REASON)]
_Times = Annotated[dict[Count, Microseconds], Field(min_length=1, max_length=64)]


class Permutes(Record):
    """Microseconds to sort tokens by expert, and to put them back."""

    triton_permute: Microseconds
    cuda_permute: Microseconds
    triton_unpermute: Microseconds
    cuda_unpermute: Microseconds


class BackendComparison(Record):
    # By --moe-backend, and then by token count. Triton's are with the tuned files.
    times: Annotated[dict[BackendName, _Times], Field(max_length=64)]
    not_run: Annotated[dict[BackendName, _Reason], Field(max_length=64)]
    permutes: Annotated[dict[Count, Permutes], Field(max_length=64)]
    permutes_not_run: _Reason | None = None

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


@dataclass(frozen=True)
class Advice:
    backend: str
    speedup: float  # over tuned Triton, on the geometric mean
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


def advise(shapes: Sequence[BackendComparison]) -> Advice:
    """Recommend a backend. One flag serves all layers, so it must have run on every shape."""
    speedups = {
        name: geometric_mean(
            us / each.times[name][count]
            for each in shapes
            for count, us in each.times[TRITON].items()
        )
        for name in shapes[0].times
        if name != TRITON and all(name in each.times for each in shapes)
    }
    best = max(speedups.items(), key=lambda item: item[1], default=None)
    return Advice(*best, None) if best and best[1] >= _MIN_SPEEDUP else Advice(TRITON, 1, best)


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
