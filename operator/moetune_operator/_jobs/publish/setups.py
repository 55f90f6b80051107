"""Gives the verdict on each of a job's runs, under what the job and the chart allow."""

from collections.abc import Collection
from dataclasses import dataclass, field

from moetune._base.schema import digest
from moetune._plugin.table import is_table
from moetune._records.options import DECODE
from moetune._records.result import Setup
from moetune._records.traffic import Traffic
from moetune._records.verdict import Allowed, Verdict, choose
from moetune_operator._jobs.observe.run_records import Run, plugins
from moetune_operator._resource.names import BACKEND_KEY, PLUGIN_SUFFIX, slug
from moetune_operator._resource.spec import Apply
from moetune_operator._runtime.settings import Settings

OFF = "apply.files is false"
NO_FLAG = "apply.backend is false"
NO_PLUGIN = "apply.kernels is false"


@dataclass(frozen=True)
class Setups:
    apply: Apply = field(default_factory=Apply)
    traffic: Traffic = field(default_factory=Traffic)
    withdrawn: Collection[str] = ()  # entries of the files annotation
    settings: Settings = field(default_factory=Settings)
    _verdicts: dict[tuple[str, str, int, str], Verdict] = field(default_factory=dict, init=False)

    def of(self, run: Run) -> Verdict:
        if (key := (run.device, run.request, run.serial, run.id)) not in self._verdicts:
            self._verdicts[key] = choose(run.result, self.traffic, self._allowed(run))
        return self._verdicts[key]

    def is_withdrawn(self, run: Run, setup: Setup) -> bool:
        """Return whether any part of it is. Otherwise a server could get that part once more."""
        return bool(self.withdrawn) and any(e in self.withdrawn for e in entries_of(run, setup))

    def _allowed(self, run: Run) -> Allowed:
        apply, is_pinned = (
            self.settings.consented(self.apply),
            run.result.options.moe_backend != "auto",
        )
        value = "allowKernels" if self.apply.kernels else "allowDecodeKernel"
        why_no_plugin = f"the chart's {value} is false" if self.apply.plugin else NO_PLUGIN
        return Allowed(
            why_nothing="" if apply.files else OFF,
            why_no_flag="the server sets its own backend"
            if is_pinned
            else NO_FLAG * (not apply.backend),
            why_no_plugin="" if apply.plugin else why_no_plugin,
            kernels=None if apply.kernels else (DECODE,),
            plugins=plugins(),
            withdrawn=[each.name for each in run.result.setups if self.is_withdrawn(run, each)],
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
