"""Compares the whole engine as the server has it, and as moetune would run it.

The MoE layer is only part of a step, and a backend that suits one layer may not start the model.
Each start is a process of its own, and gets a set-up just as a pod would.
"""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from moetune._base.errors import MoetuneError
from moetune._base.plugin_folder import write_plugin
from moetune._base.progress import Listener, Progress
from moetune._base.schema import Record
from moetune._formats.vllm import ENGINE, FOLDER_VARIABLE, loaded_files
from moetune._kernel.engine_steps import StepTimes
from moetune._kernel.protocol import Workers
from moetune._plugin.log_lines import SERVES, STANDS_ASIDE
from moetune._records.headline import setup_text
from moetune._records.verification import Phase, Scope, Step
from moetune._runner.process import START_SECONDS, EngineProcess
from moetune._runner.ray_runtime import local_worker_env
from moetune._runner.workers import WORKERS
from moetune._tuning.engine_plan import EnginePlan, Server, Sizes, plan_engine
from moetune._tuning.latency import Comparison, step_of

_HUGE_ERROR = 1000
_Times = dict[tuple[Phase, int], StepTimes]  # of one start


@dataclass(frozen=True)
class Change:
    """A set-up, as an engine is started with it."""

    configs: Path | None
    backend: str | None = None
    plugin: bool = False
    reads_files: bool = True  # Its backend is to load one of the engine's own config files.

    def __str__(self) -> str:
        files = bool(self.configs) and self.reads_files
        return setup_text(ENGINE, self.backend, files=files, plugin=self.plugin)


class Outcome(Record):
    steps: tuple[Step, ...]
    comparisons: tuple[Comparison, ...]  # of each step on both clocks
    scope: Scope
    output_error: float | None  # of the worst expert, relative to one token's output
    site_packages: str  # the folder that holds the engine


def verify(
    server: Server,
    setups: Sequence[Change],
    sizes: Sizes,
    starts: tuple[int, int],
    listener: Listener,
    workers: Workers = WORKERS[ENGINE.name],
    why_useless: Callable[[Change, EnginePlan], str | None] = lambda setup, plan: None,
) -> list[Outcome | MoetuneError]:
    """Compare each set-up with the server as it is. Raise if that itself cannot be timed.

    `starts` counts the starts of the stock engine, which all set-ups share, and those of each.
    """
    for folder in filter(None, (setup.configs for setup in setups if setup.reads_files)):
        if not any(folder.glob("E=*.json")):
            raise MoetuneError(f"{folder} holds no config files.")
    if not (sizes.batches or sizes.prompts):
        raise MoetuneError("There is nothing to time: give --decode or --prefill.")
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="moetune-")))
        engines = cleanup.enter_context(closing(_Engines(workers, scratch / "plugin")))
        engines.prepare(None)
        listener(Progress(percent=0, text="asking vLLM about the server"))
        backends = {setup.backend for setup in setups if setup.backend}
        plan = plan_engine(server, sizes, backends, workers.asker, scratch / "model")
        trial = _Trial(plan, engines, scratch / "outputs", listener)
        for setup in setups:
            if why := plan.refusals.get(setup.backend or "") or why_useless(setup, plan):
                trial.failures[setup] = MoetuneError(why)
        trial.run([setup for setup in setups if setup not in trial.failures], *starts)
    return [trial.failures.get(setup) or trial.outcome(setup) for setup in setups]


class _Engines:
    """Starts each engine's process ahead of its turn, since importing vLLM needs no GPU."""

    def __init__(self, workers: Workers, plugin: Path) -> None:
        assert workers.server is not None
        self._factory, self._plugin, self._env = workers.server, plugin, local_worker_env()
        self._waiting: dict[Change | None, EngineProcess] = {}
        write_plugin(plugin)

    def prepare(self, setup: Change | None) -> None:
        if setup in self._waiting:
            return
        configs = str(setup.configs.resolve()) if setup and setup.configs else None
        env = {**self._env.env, FOLDER_VARIABLE: configs}
        if setup and setup.plugin:
            paths = str(self._plugin), env["PYTHONPATH"]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._waiting[setup] = EngineProcess(replace(self._env, env=env), self._factory)

    def take(self, setup: Change | None) -> EngineProcess:
        self.prepare(setup)
        return self._waiting.pop(setup)

    def close(self) -> None:
        for process in self._waiting.values():
            process.close()
        self._env.clean_up()


class _Trial:
    """Takes the engines through their steps. The stock engine is the set-up None."""

    def __init__(
        self, plan: EnginePlan, engines: _Engines, outputs: Path, listener: Listener
    ) -> None:
        self._plan, self._engines, self._outputs, self._listener = plan, engines, outputs, listener
        self._times: dict[Change | None, list[_Times]] = defaultdict(list)
        self._errors: dict[Change, float | None] = {}
        self._scope, self._has_outputs = plan.scope, False
        self.failures: dict[Change, MoetuneError] = {}

    def run(self, setups: Sequence[Change], stock_starts: int, own_starts: int) -> None:
        order: list[Change | None] = []
        for number in range(max(stock_starts, own_starts)):
            turn = [None] * (number < stock_starts) + list(setups) * (number < own_starts)
            order += reversed(turn) if number % 2 else turn  # against drift
        for index, setup in enumerate(order):
            if setup in self.failures or self.failures.keys() >= set(setups):
                continue
            text = f"vLLM with {setup}" if setup else "vLLM as the server has it"
            percent = 100 * index // len(order)
            with closing(self._engines.take(setup)) as engine:
                for following in order[index + 1 : index + 2]:
                    self._engines.prepare(following)
                try:
                    self._listener(Progress(percent=percent, text=f"starting {text}"))
                    self._start(engine, setup)
                    self._listener(Progress(percent=percent, text=f"timing {text}"))
                    self._measure(engine, setup)
                except MoetuneError as error:
                    if setup is None:
                        raise
                    self.failures[setup] = error

    def outcome(self, setup: Change) -> Outcome:
        steps, comparisons = [], []
        for key in self._times[None][0]:
            stock, ours = ([start[key] for start in self._times[each]] for each in (None, setup))
            gpu, wall = (
                Comparison.of(*key, clock, [s[clock] for s in stock], [s[clock] for s in ours])
                for clock in ("GPU", "wall")
            )
            steps.append(step_of(gpu, wall, self._plan.sizes.context))
            comparisons += [wall, gpu]
        return Outcome(
            steps=tuple(steps),
            comparisons=tuple(comparisons),
            scope=self._scope,
            output_error=self._errors[setup],
            site_packages=self._plan.settings.site_packages,
        )

    def _start(self, engine: EngineProcess, setup: Change | None) -> None:
        flag = {"moe_backend": setup.backend} if setup and setup.backend else {}
        model, arguments = self._plan.model, {**self._plan.arguments, **flag}
        absent = engine.call("start", model, arguments, timeout_seconds=4 * START_SECONDS)
        is_replaced = bool(absent) and self._scope.replaced_all_to_all
        self._update_scope(absent_ranks=absent, replaced_all_to_all=is_replaced)

    def _measure(self, engine: EngineProcess, setup: Change | None) -> None:
        sizes, is_first = self._plan.sizes, not self._times[None]
        times: _Times = {}
        # The first start finds the batches that fit, and all others take the same.
        held = [n for start in self._times[None][:1] for phase, n in start if phase == "decode"]
        for batch in held or sizes.batches:
            while (found := engine.call("decode", batch, sizes.context)) is None:
                if batch == 1 or not is_first:
                    raise MoetuneError(f"the KV cache cannot hold {batch} x {sizes.context} tokens")
                self._update_scope(batch_limit=(batch := batch // 2))
            times["decode", batch] = found
        times |= {("prefill", n): engine.call("prefill", n) for n in sizes.prompts}
        if setup:
            _check_use(setup, engine.log())
        if not self._times[setup]:
            self._check_outputs(engine, setup, times)
        self._times[setup].append(times)

    def _check_outputs(self, engine: EngineProcess, setup: Change | None, times: _Times) -> None:
        each = {"decode": self._plan.settings.tokens_per_sequence, "prefill": 1}
        where = str(self._outputs), sorted({size * each[phase] for phase, size in times})
        if setup is None:
            try:
                engine.call("save_outputs", *where)
                self._has_outputs = True
            except MoetuneError as why:  # A model's own kind of layer may take other inputs.
                self._listener(Progress(percent=0, text=f"cannot run a MoE layer alone: {why}"))
            return
        error = engine.call("compare_outputs", *where) if self._has_outputs else None
        self._errors[setup] = error and round(min(error, _HUGE_ERROR), 4)

    def _update_scope(self, **fields: object) -> None:
        self._scope = self._scope.model_copy(update=fields)


def _check_use(setup: Change, log: str) -> None:
    folder = setup.configs and setup.configs.resolve()
    if (
        folder
        and setup.reads_files
        and all(Path(path).parent != folder for path in loaded_files(log))
    ):
        raise MoetuneError(
            f"vLLM loaded no file from {setup.configs}. They are for another shape or GPU, "
            "or its backend ignores them: see --tp and --moe-backend triton."
        )
    if setup.plugin and SERVES not in log:
        why = log.partition(STANDS_ASIDE)[2].partition("\n")[0][:200]
        why = why or "it did not load. VLLM_PLUGINS must name moetune if it is set"
        raise MoetuneError(f"The plugin did not serve: {why.rstrip('.')}.")
