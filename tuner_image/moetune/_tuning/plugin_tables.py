"""Finds the ranges of token counts in which the plugin's kernels beat a backend."""

from collections.abc import Iterator
from itertools import chain, pairwise

from moetune._base.errors import EngineError
from moetune._kernel.benchmark import Benchmarker, Failure
from moetune._kernel.candidate import Candidate, OnBackend, Prepared
from moetune._kernel.config import ByTokens
from moetune._plugin import source_digest
from moetune._plugin.kernels import KERNELS
from moetune._plugin.layer import Layer
from moetune._records.backend_comparison import MAX_REASON
from moetune._records.options import DEFAULT_TOKENS, Options
from moetune._records.table import PluginTable, Range
from moetune._search.accept.finalists import select
from moetune._search.kernels import best_on, kernel_batches
from moetune._search.pending import PendingBatches
from moetune._search.timings import Timings
from moetune._tuning.hooks import SearchHooks


class PluginSearch:
    """Searches on the first backend. The others' layouts change little, so they reuse its best."""

    def __init__(
        self,
        benchmarker: Benchmarker,
        tokens: tuple[int, ...],
        options: Options,
        hooks: SearchHooks,
    ) -> None:
        self._benchmarker, self._tokens = benchmarker, tokens
        self._options, self._hooks = options, hooks
        self._found: dict[Layer, Timings[Candidate]] = {}

    def on(
        self, backend: str, prepared: Prepared | Failure, baseline: ByTokens[Candidate]
    ) -> tuple[PluginTable, ByTokens[Candidate]]:
        """Return the plugin's table for a backend, and what then serves each token count."""
        table = PluginTable(source=source_digest(), tried=self._options.kernel_names)
        timings = self._search(backend, prepared, baseline)
        if isinstance(timings, Failure):
            return table.model_copy(update={"problem": timings.reason[:MAX_REASON]}), baseline
        assert isinstance(prepared, Prepared)
        self._hooks.report(0.93, f"validating the plugin's kernels against {backend}")
        keys, recorded = {*DEFAULT_TOKENS, *self._tokens}, bool(self._options.expert_counts)
        schedule, _ = select(self._benchmarker, timings, baseline, keys, recorded=recorded)
        found = {"layer": prepared.layer, "experts_class": prepared.experts_class}
        return table.model_copy(update=found | {"ranges": tuple(_ranges(schedule))}), schedule

    def _search(
        self, backend: str, prepared: Prepared | Failure, baseline: ByTokens[Candidate]
    ) -> Timings[Candidate] | Failure:
        if isinstance(prepared, Failure):
            return prepared
        if why := "it does not run LoRA adapters" if self._options.lora else prepared.why_no_plugin:
            return Failure(why)
        layer, names = Layer(**prepared.layer), self._options.kernel_names  # type: ignore[arg-type]
        if not any(KERNELS[name].space(layer, count) for name in names for count in self._tokens):
            reasons = (KERNELS[name].why_not(layer) for name in names)
            return Failure(next(filter(None, reasons), "no kernel takes the tuned token counts"))
        search = f"{backend} {' '.join(names)} {source_digest()}"
        timings: Timings[Candidate] = self._hooks.resume(search, self._tokens)
        pending = PendingBatches(self._benchmarker, timings, baseline)
        try:
            if earlier := self._found.get(layer):
                pending.run([best_on(backend, earlier)])
            else:
                go_on = self._hooks.watch(search, timings, lambda: 0.92)
                searches = (kernel_batches(OnBackend(backend, n), layer, timings) for n in names)
                pending.run(chain(*searches), go_on)
                self._hooks.save(search, timings)
        except EngineError as error:
            return Failure(str(error))
        self._found[layer] = timings
        ran = timings.tried - timings.dropped.keys() - set(map(baseline.at, self._tokens))
        why = next(iter(timings.dropped.values()), "the time limit was reached")
        return timings if ran else Failure(f"none of its kernels ran: {why}")


def _ranges(schedule: ByTokens[Candidate]) -> Iterator[Range]:
    """A winner's range always has an end, so the last step is the backend's own."""
    for (first, each), (after, _) in pairwise(schedule.steps):
        if isinstance(each, OnBackend) and each.kernel:
            yield Range(
                first=first, last=after - 1, kernel=each.kernel, parameters=dict(each.parameters)
            )
