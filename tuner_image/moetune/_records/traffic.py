"""Says how much each token count matters to a server, and weighs timings by that."""

from collections.abc import Collection, Mapping
from statistics import geometric_mean
from typing import Annotated, Literal, Self

from pydantic import Field

from moetune._base.schema import Record
from moetune._records.config_checks import Count
from moetune._records.options import MAX_TOKENS

MAX_BUCKETS = 64
TrafficKind = Literal["mixed", "decode", "prefill", "observed"]
PRESETS: tuple[TrafficKind, ...] = ("mixed", "decode", "prefill")
LARGEST_DECODE = 256  # tokens in one step


class Traffic(Record):
    kind: TrafficKind = "mixed"
    # If observed: how many steps had at most this many tokens, and more than the key before.
    steps: dict[Count, Annotated[float, Field(ge=0)]] = Field(
        default_factory=dict, max_length=MAX_BUCKETS
    )
    # The data-parallel ranks. A MoE layer gets the tokens of all their steps at once.
    ranks: Annotated[int, Field(ge=1, le=4096)] = 1

    @classmethod
    def observed(cls, steps: Mapping[int, float], ranks: int = 1) -> Self:
        return cls(kind="observed", steps=dict(sorted(steps.items())), ranks=ranks)

    def gain(self, before: Mapping[int, float], after: Mapping[int, float]) -> float:
        """Return the speed-up from the times `before` to those `after`, both by token count.

        Under observed traffic it is that of the total time. Otherwise it is a geometric mean.
        """
        weights = self.weights(before)
        if self.kind != "observed":
            return geometric_mean(before[count] / after[count] for count in weights)
        old, new = (sum(us[n] * weight for n, weight in weights.items()) for us in (before, after))
        return old / new

    def weights(self, counts: Collection[int]) -> dict[int, float]:
        """Return the weight of each token count that has any."""
        weights: dict[int, float] = {}
        for (low, high), steps in self._ranges().items():
            low, high = low * self.ranks, high * self.ranks
            if self.steps:  # A rank without work runs one token.
                low = max(low, self.ranks - 1)
            inside = [count for count in counts if low < count <= high]
            inside = inside or [min(counts, key=lambda n: max((low + 1) / n, n / high))]
            for count in inside:
                weights[count] = weights.get(count, 0) + steps / len(inside)
        return weights

    def _ranges(self) -> dict[tuple[int, int], float]:
        if any(self.steps.values()):
            bounds = sorted(self.steps)
            ranges = zip([0, *bounds], bounds, strict=False)
            return {each: self.steps[each[1]] for each in ranges if self.steps[each[1]]}
        ends = {"decode": (0, LARGEST_DECODE), "prefill": (LARGEST_DECODE, MAX_TOKENS)}
        return {ends.get(self.kind, (0, MAX_TOKENS)): 1}
