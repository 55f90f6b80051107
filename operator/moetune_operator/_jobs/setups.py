"""Decides what of a run is worth giving to servers: its files, and a backend's flag."""

from collections.abc import Collection
from dataclasses import dataclass, field

from moetune._records.backend_comparison import TRITON
from moetune._records.gain import files_gain, gain_of
from moetune._records.result import Result, ShapeResult
from moetune._records.traffic import Traffic
from moetune_operator._resource.names import BACKEND_KEY
from moetune_operator._resource.spec import Apply

OFF = "apply.files is false"
WITHDRAWN = "a server did not come back with it"


@dataclass(frozen=True)
class Setups:
    apply: Apply = field(default_factory=Apply)
    traffic: Traffic = field(default_factory=Traffic)
    withdrawn: Collection[str] = ()  # entries of the files annotation

    def why_no_files(self, result: Result, part: ShapeResult) -> str | None:
        if not self.apply.files:
            return OFF
        if not part.won:
            return f"nothing beat {result.engine.title}'s own choice"
        with_files = (each for each in result.verifications if each.backend is None)
        if harm := next(filter(None, (each.harm(self.traffic) for each in with_files)), None):
            return harm
        if self.backend(result) == TRITON:  # The flag was proven together with the files.
            return None
        return self._too_little(files_gain(part, self.traffic))

    def gives_anything(self, result: Result) -> bool:
        reasons = (self.why_no_files(result, part) for part in result.shapes)
        return None in reasons or self.wants_lora_files(result) or bool(self.backend(result))

    def wants_lora_files(self, result: Result) -> bool:
        tuned = (each for part in result.shapes for each in part.lora if each.won)
        return self.apply.files and any(not self._too_little(each.speedup()) for each in tuned)

    def backend(self, result: Result) -> str | None:
        """Return the backend whose flag a server on this run's GPU type is to get."""
        gain = gain_of(result.under(self.traffic))
        return gain.backend if gain and self.why_no_flag(result) is None else None

    def why_no_flag(self, result: Result) -> str | None:
        """Return why the flag that the run's gain needs is not added. None if it needs none."""
        gain = gain_of(result.under(self.traffic))
        if gain is None or gain.backend is None:
            return None
        if result.options.moe_backend != "auto":
            return "the server sets its own backend"
        if not (self.apply.files and self.apply.backend):
            return "apply.backend is false" if self.apply.files else OFF
        if f"{BACKEND_KEY}={gain.backend}" in self.withdrawn:
            return WITHDRAWN
        if not gain.verifications:
            return "the whole engine was not tried with it"
        doubts = filter(None, (each.doubt(self.traffic) for each in gain.verifications))
        return self._too_little(gain.layer) or next(doubts, None)

    def _too_little(self, gain: float) -> str | None:
        if round(gain, 4) >= self.apply.min_speedup:
            return None
        return f"the gain of {gain - 1:.1%} is under apply.minGain"
