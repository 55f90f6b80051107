"""Gives the verdict on each of a job's runs, under what the job and the chart allow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from moetune._base.schema import digest
from moetune._plugin.table import is_table
from moetune._records.options import DECODE
from moetune._records.result import Setup
from moetune._records.traffic import Traffic
from moetune._records.verdict import WITHDRAWN, Allowed, Verdict, choose
from moetune_operator._jobs.observe.run_records import Run, plugins
from moetune_operator._jobs.observe.withdrawals import Withdrawal
from moetune_operator._resource.names import BACKEND_KEY, PLUGIN_SUFFIX, slug
from moetune_operator._resource.spec import Apply
from moetune_operator._resource.status import Tag
from moetune_operator._runtime.settings import Settings

NO_FLAG = "apply.backend is false"
NO_PLUGIN = "apply.kernels is false"


@dataclass(frozen=True)
class Setups:
    apply: Apply = field(default_factory=Apply)
    traffic: Traffic = field(default_factory=Traffic)
    settings: Settings = field(default_factory=Settings)
    withdrawals: Mapping[str, Withdrawal] = field(default_factory=dict)
    tags: Sequence[Tag] = ()
    why_off: str = ""
    plugin_refused: str | None = None
    _verdicts: dict[tuple[str, str, int, str], Verdict] = field(default_factory=dict, init=False)

    def of(self, run: Run) -> Verdict:
        if (key := (run.device, run.request, run.serial, run.id)) not in self._verdicts:
            self._verdicts[key] = choose(run.result, self.traffic, self._allowed(run))
        return self._verdicts[key]

    def withdrawn(self, run: Run, setup: Setup) -> dict[str, set[str]]:
        """Return a set-up's withdrawn parts, by withdrawal. One is enough to bar all of it."""
        parts = entries_of(run, setup) if self.withdrawals else ()
        return {n: own for n, each in self.withdrawals.items() if (own := each.among(run, parts))}

    def why_unusable(self, run: Run) -> str | None:
        """Return why pods get nothing of a run. A withdrawn flag or plugin goes alone."""
        return self._why_outdated(run) or (
            WITHDRAWN if self.withdrawn(run, run.result.setups[0]) else None
        )

    def _why_outdated(self, run: Run) -> str:
        moved = (t for t in self.tags if t.image == run.images[0] and t.digest != run.image_digest)
        return next(
            (f"{t.image} has moved to {t.digest[:19]}" for t in moved if run.image_digest), ""
        )

    def _allowed(self, run: Run) -> Allowed:
        apply, is_pinned = (
            self.settings.consented(self.apply),
            run.result.options.moe_backend != "auto",
        )
        value = "allowKernels" if self.apply.kernels else "allowDecodeKernel"
        why_no_plugin = f"the chart's {value} is false" if self.apply.plugin else NO_PLUGIN
        return Allowed(
            why_nothing=self.why_off or self._why_outdated(run),
            why_no_flag="the server sets its own backend"
            if is_pinned
            else NO_FLAG * (not apply.backend),
            why_no_plugin=self.plugin_refused or "" if apply.plugin else why_no_plugin,
            kernels=None if apply.kernels else (DECODE,),
            plugins=plugins(),
            withdrawn=[each.name for each in run.result.setups if self.withdrawn(run, each)],
            min_speedup=apply.min_speedup,
            needs_proof=True,
        )


def entries_of(run: Run, setup: Setup) -> set[str]:
    """Return a set-up's parts, as a pod's files annotation names them."""
    files = run.result.files(setup).items()
    flag = [f"{BACKEND_KEY}={setup.backend}"] if setup.backend else []
    return {*(f"{key_of(run, name)}={digest(text, length=8)}" for name, text in files), *flag}


def key_of(run: Run, name: str) -> str:
    """Return a file's key in the job's ConfigMap. It is the same in each run."""
    suffix = PLUGIN_SUFFIX if is_table(name) else ".json"
    return f"{gpu_prefix(run)}{digest(run.images[0], name, length=10)}{suffix}"


def gpu_prefix(run: Run) -> str:
    """Return the prefix of the ConfigMap keys of a run's files."""
    return f"{slug(run.result.environment.device_name, 40) or 'gpu'}."
