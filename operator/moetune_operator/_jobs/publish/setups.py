"""Decides what of a run is worth giving to servers: files, a backend's flag and the plugin."""

from collections.abc import Collection
from dataclasses import dataclass, field

from moetune._base.version import VERSION
from moetune._records.backend_comparison import TRITON
from moetune._records.gain import Gain, files_gain, gain_of, unaided_gain
from moetune._records.result import Result, ShapeResult
from moetune._records.traffic import Traffic
from moetune._records.verification import why_no_room_for_plugin
from moetune_operator._resource.names import BACKEND_KEY, is_decode_key
from moetune_operator._resource.spec import Apply
from moetune_operator._resource.status import MountedPlugin
from moetune_operator._runtime.settings import Settings

OFF = "apply.files is false"
WITHDRAWN = "a server did not come back with it"
NO_FLAG = "apply.backend is false"


@dataclass(frozen=True)
class Setups:
    apply: Apply = field(default_factory=Apply)
    traffic: Traffic = field(default_factory=Traffic)
    withdrawn: Collection[str] = ()  # entries of the files annotation
    plugin: MountedPlugin | None = None  # where it comes from, if the chart allows it

    def as_served(self, result: Result) -> Result:
        """Return the result under the servers' traffic, with the decode kernel if they get it."""
        result = result.under(self.traffic)
        return result.without_decode() if self.why_no_plugin(result) else result

    def why_no_plugin(self, result: Result) -> str | None:
        if not (self.apply.files and self.apply.decode_kernel):
            return "apply.decodeKernel is false" if self.apply.files else OFF
        if self.plugin is None:
            return "the chart's allowDecodeKernel is false"
        if not result.has_decode:
            tried = [part.decode for part in result.shapes if part.decode]
            lost = "it did not beat tuned Triton" if tried else "this run did not try it"
            return next((each.problem.rstrip(".") for each in tried if each.problem), lost)
        if result.tuner_version != VERSION:
            return "another version of the plugin was verified"
        if any(is_decode_key(entry.partition("=")[0]) for entry in self.withdrawn):
            return WITHDRAWN
        gain = gain_of(result.under(self.traffic))
        if gain is None or not gain.decode_kernel:
            return "Triton is not known to be the fastest backend with it"
        if why := self._why_not_pinned(result, gain) or self._why_unproven(gain):
            return why
        return why_no_room_for_plugin(site_packages(result))

    def why_no_files(self, result: Result, part: ShapeResult) -> str | None:
        if not self.apply.files:
            return OFF
        if not part.won:
            return f"nothing beat {result.engine.title}'s own choice"
        with_files = (v for v in result.verifications if not (v.backend or v.decode_kernel))
        if harm := next(filter(None, (each.harm(self.traffic) for each in with_files)), None):
            return harm
        if self.backend(result) == TRITON:  # The flag was proven together with the files.
            return None
        return self._too_little(files_gain(part, self.traffic))

    def helps_own_backend(self, result: Result) -> bool:
        """Return whether files alone are known to make the server's own backend faster."""
        gains = (unaided_gain(part, self.traffic) or 1 for part in result.shapes)
        is_read = any(part.is_read for part in result.shapes)
        return is_read or any(gain > 1 and not self._too_little(gain) for gain in gains)

    def why_withheld(self, result: Result) -> str | None:
        """Return why servers do not get the fastest set-up of a result, as they are served it."""
        if (gain := gain_of(result)) is None or gain.layer <= 1:
            return None
        if gain.backend:
            return self.why_no_flag(result)
        reasons = [self.why_no_files(result, part) for part in result.shapes]
        return reasons[0] if all(reasons) and not gain.decode_kernel else None

    def gives_anything(self, result: Result) -> bool:
        reasons = (self.why_no_files(result, part) for part in result.shapes)
        more = self.wants_lora_files(result), self.backend(result), not self.why_no_plugin(result)
        return None in reasons or any(more)

    def wants_lora_files(self, result: Result) -> bool:
        tuned = (each for part in result.shapes for each in part.lora if each.won)
        return self.apply.files and any(not self._too_little(each.speedup()) for each in tuned)

    def backend(self, result: Result) -> str | None:
        """Return the backend whose flag a server on this run's GPU type is to get."""
        gain = gain_of(self.as_served(result))
        return gain.backend if gain and self.why_no_flag(result) is None else None

    def why_no_flag(self, result: Result) -> str | None:
        """Return why the flag that the run's gain needs is not added. None if it needs none."""
        gain = gain_of(self.as_served(result))
        if gain is None or gain.backend is None:
            return None
        return self._why_not_pinned(result, gain) or self._why_unproven(gain)

    def _why_not_pinned(self, result: Result, gain: Gain) -> str | None:
        """Return why the flag that a gain needs may not be added."""
        if gain.backend is None:
            return None
        if result.options.moe_backend != "auto":
            return "the server sets its own backend"
        if not (self.apply.files and self.apply.backend):
            return NO_FLAG if self.apply.files else OFF
        return WITHDRAWN if f"{BACKEND_KEY}={gain.backend}" in self.withdrawn else None

    def _why_unproven(self, gain: Gain) -> str | None:
        if not gain.verifications:
            return "the whole engine was not tried with it"
        doubts = filter(None, (each.doubt(self.traffic) for each in gain.verifications))
        return self._too_little(gain.layer) or next(doubts, None)

    def _too_little(self, gain: float) -> str | None:
        if round(gain, 4) >= self.apply.min_speedup:
            return None
        return f"the gain of {gain - 1:.1%} is under apply.minGain"


def plugin_source(settings: Settings) -> MountedPlugin | None:
    if not settings.allow_decode_kernel:
        return None
    return MountedPlugin(
        image=settings.tuner_image,
        pull_policy=settings.tuner_pull_policy,
        pull_secrets=tuple(each["name"] for each in settings.tuner_pull_secrets),
    )


def site_packages(result: Result) -> str:
    """Return the folder that holds the engine's package, as the run saw it."""
    return next((each.site_packages for each in result.verifications if each.site_packages), "")
