"""Chooses the traffic that a job's gains are weighted by. It has no side effects."""

import math
import shlex
from collections.abc import Mapping
from itertools import pairwise

from moetune._planning.server_args import ServerArgs, largest_data_size
from moetune._records.traffic import Traffic
from moetune_operator._resource.spec import Spec
from moetune_operator._resource.status import Bucket, TrafficStatus, TunedFor

# The steps of the job's servers by bucket, or why they are not known. None before the first try.
Reading = Mapping[int, float] | str | None
# The octaves by which a token's step must have grown or shrunk, before a new reading counts.
# Otherwise each reading would rewrite the status, and could switch a server's backend.
_MIN_SHIFT = 0.6


def traffic_status(
    spec: Spec, reading: Reading, before: TrafficStatus | None, tuned_for: TunedFor | None
) -> TrafficStatus:
    phases = {each.phase for each in _layouts(spec, tuned_for)}
    usual = (phases.pop() if len(phases) == 1 else None) or "mixed"
    if (kind := spec.tuning.traffic) != "observed":
        return TrafficStatus(kind=usual if kind == "mixed" else kind)
    known = before if before and before.kind == "observed" else None
    if isinstance(reading, Mapping):
        total = sum(reading.values())
        steps = tuple(Bucket(tokens=n, share=round(each / total, 6)) for n, each in reading.items())
        new = TrafficStatus(kind="observed", steps=steps)
        return known if known and _shift(known, new) < _MIN_SHIFT else new
    if known or (reading is None and before and before.note):
        return known or before or TrafficStatus(kind=usual)
    why = reading or "they have not been read yet"
    note = f"{usual.capitalize()} traffic stands in for the servers' own: {why}."
    return TrafficStatus(kind=usual, note=note)


def data_ranks(spec: Spec, tuned_for: TunedFor | None) -> int:
    """Return the servers' data-parallel size. It is remembered while they have no pod."""
    layouts = _layouts(spec, tuned_for)
    return largest_data_size(layouts, default=max(each.data for each in spec.parallelism))


def _layouts(spec: Spec, tuned_for: TunedFor | None) -> list[ServerArgs]:
    texts = tuned_for.args if tuned_for else ()
    return [ServerArgs.parse(spec.engine.name, shlex.split(text)) for text in texts]


def traffic_of(status: TrafficStatus | None, data_ranks: int) -> Traffic:
    if status is None or not status.steps:
        return Traffic(kind=status.kind if status else "mixed", ranks=data_ranks)
    return Traffic.observed({each.tokens: each.share for each in status.steps}, data_ranks)


def _shift(old: TrafficStatus, new: TrafficStatus) -> float:
    def share_up_to(status: TrafficStatus, bound: int) -> float:
        counts = {each.tokens: each.tokens * each.share for each in status.steps or ()}
        return sum(n for size, n in counts.items() if size <= bound) / (sum(counts.values()) or 1)

    bounds = sorted({each.tokens for status in (old, new) for each in status.steps or ()})
    return sum(
        abs(share_up_to(old, low) - share_up_to(new, low)) * math.log2(high / low)
        for low, high in pairwise(bounds)
    )
