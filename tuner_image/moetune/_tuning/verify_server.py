"""Compares the whole engine as the server has it, and as moetune would run it.

The MoE layer is only part of a step, and a backend that suits one layer may not start the model.
"""

import math
import os
import tempfile
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import Field

from moetune._base.errors import MoetuneError
from moetune._base.plugin_folder import write_plugin
from moetune._base.progress import Listener, Progress
from moetune._base.schema import Record
from moetune._formats.vllm import ENGINE, FOLDER_VARIABLE, loaded_files
from moetune._formats.vllm_decode import ACTIVE
from moetune._kernel.protocol import WorkerFactory, Workers
from moetune._planning.server_args import ServerArgs
from moetune._records.gain import setup_text
from moetune._records.verification import Scope
from moetune._runner.process import START_SECONDS, EngineProcess
from moetune._runner.ray_runtime import local_worker_env
from moetune._runner.workers import WORKERS
from moetune._tuning.fewer_layers import layer_count, layers_that_fit, with_layers
from moetune._tuning.latency import Comparison, Latency

_Step = tuple[str, int]  # its phase and size
_Logits = dict[_Step, list[float]]
_VISIBLE = 0.01  # The experts must change the logits by this much for a comparison to count.
_HUGE_ERROR = 1000


@dataclass(frozen=True)
class Server:
    files: Mapping[str, Any]  # the model's configs
    args: ServerArgs
    more: Mapping[str, Any] = field(default_factory=dict)  # further arguments of the engine's class
    name: str | None = None  # to start the model by, in place of its configs
    layers: int | None = None  # to run. The default is all that fit.


@dataclass(frozen=True)
class Setup:
    """What moetune would change."""

    configs: Path | None
    backend: str | None = None
    decode_kernel: bool = False

    def __str__(self) -> str:
        return setup_text(ENGINE, self.backend, decode_kernel=self.decode_kernel)


class Outcome(Record):
    comparisons: tuple[Comparison, ...]
    scope: Scope
    # How far the logits differ, as a fraction of what the experts add to them.
    output_error: float | None
    site_packages: str = Field(default="", exclude=True)  # the folder that holds the engine


def verify(
    server: Server,
    setup: Setup,
    batches: Sequence[int],
    prompts: Sequence[int],
    runs: int,
    listener: Listener,
    workers: Workers = WORKERS[ENGINE.name],
) -> Outcome:
    if setup.configs and not any(setup.configs.glob("E=*.json")):
        raise MoetuneError(f"{setup.configs} holds no config files.")
    steps = dict.fromkeys([("decode", n) for n in batches] + [("prefill", n) for n in prompts])
    if not steps:
        raise MoetuneError("There is nothing to time: give --decode or --prefill.")
    assert workers.server is not None
    times: dict[tuple[str, int, str], dict[bool, list[list[float]]]] = {}
    logits: dict[str, _Logits] = {}
    # Our set-up comes first, to learn soon if it fails. Then the sides alternate, against drift.
    order = [ours for run in range(runs) for ours in ((False, True) if run % 2 else (True, False))]
    model, site_packages = None, ""
    with closing(_engines(workers.server, setup, order)) as engines:
        for index, (ours, engine) in enumerate(engines):
            text = f"vLLM with {setup}" if ours else "vLLM as the server has it"
            listener(Progress(percent=100 * index // len(order), text=text))
            if model is None:  # Here, so that the engines import vLLM meanwhile.
                model, layers = _model(server, workers)
            arguments = server.args.keywords() | dict(server.more)
            arguments |= {"moe_backend": setup.backend} if ours and setup.backend else {}
            left_out = engine.call(
                "start", model, arguments, batches, prompts, timeout_seconds=4 * START_SECONDS
            )
            for step in steps:
                for clock, step_ms in engine.call(*step, timeout_seconds=START_SECONDS).items():
                    if step_ms:  # A model may run in a way that the GPU's clock does not see.
                        sides = times.setdefault((*step, clock), {False: [], True: []})
                        sides[ours].append(step_ms)
            if ours:
                _check_use(setup, engine.log())
                site_packages = engine.call("site_packages", timeout_seconds=START_SECONDS)
            if index < 2:
                logits |= _logits(engine, list(steps), ours=ours)
    comparisons = (
        Comparison.of(*step, Latency.of(sides[False]), Latency.of(sides[True]))
        for step, sides in times.items()
    )
    scope = Scope(layers=layers, **left_out)
    return Outcome(
        comparisons=tuple(comparisons),
        scope=scope,
        output_error=_error(**logits),
        site_packages=site_packages,
    )


def _check_use(setup: Setup, log: str) -> None:
    folder = setup.configs and setup.configs.resolve()
    if folder and all(Path(path).parent != folder for path in loaded_files(log)):
        raise MoetuneError(
            f"vLLM loaded no file from {setup.configs}. They are for another shape or GPU, "
            "or its backend ignores them: see --tp and --moe-backend triton."
        )
    if setup.decode_kernel and ACTIVE not in log:
        raise MoetuneError(
            "The decode kernel did not become active. It leaves some layers to vLLM, as under "
            "data parallelism, and VLLM_PLUGINS must name moetune if it is set."
        )


def _model(server: Server, workers: Workers) -> tuple[object, tuple[int, int] | None]:
    """Return what to start, and if that has fewer layers, their count and the whole model's."""
    if server.name and not server.layers:
        return server.name, None
    whole = layer_count(server.files)
    count = server.layers or layers_that_fit(server.files, server.args.words(), workers.asker)
    if whole and count and count < whole:
        return with_layers(server.files, count), (count, whole)
    return server.files, None


def _logits(engine: EngineProcess, steps: Sequence[_Step], *, ours: bool) -> dict[str, _Logits]:
    def read() -> _Logits:
        return {step: engine.call("logits", *step, timeout_seconds=START_SECONDS) for step in steps}

    engine.call("keep_logits", timeout_seconds=START_SECONDS)
    if ours:
        return {"ours": read()}
    stock = read()
    engine.call("silence_experts", timeout_seconds=START_SECONDS)
    return {"stock": stock, "without_experts": read()}


def _error(ours: _Logits, stock: _Logits, without_experts: _Logits) -> float | None:
    """Return the worst step's error, or None if the experts do not show in some step's logits."""
    errors = []
    for step, expected in stock.items():
        if not len(expected) == len(ours[step]) == len(without_experts[step]):
            return None
        effect = math.dist(expected, without_experts[step])
        if not (math.isfinite(effect) and effect > _VISIBLE * math.hypot(*expected)):
            return None
        error = math.dist(expected, ours[step]) / effect
        errors.append(error if error < _HUGE_ERROR else _HUGE_ERROR)  # It may be no number.
    return round(max(errors), 4)


def _engines(
    server: WorkerFactory, setup: Setup, order: Sequence[bool]
) -> Generator[tuple[bool, EngineProcess], None, None]:
    """Yield the engines' processes, each after the last has freed the GPU.

    They are started in pairs, which import vLLM at the same time.
    """
    worker_env = local_worker_env()
    with ExitStack() as cleanup:
        cleanup.callback(worker_env.clean_up)
        changes = {FOLDER_VARIABLE: str(setup.configs.resolve()) if setup.configs else None}
        if setup.decode_kernel:
            plugin = cleanup.enter_context(tempfile.TemporaryDirectory())
            write_plugin(Path(plugin))
            paths = plugin, worker_env.env["PYTHONPATH"]
            changes["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        for at in range(0, len(order), 2):
            pair = []
            for ours in order[at : at + 2]:
                env = {**worker_env.env, **(changes if ours else {FOLDER_VARIABLE: None})}
                pair.append((ours, EngineProcess(replace(worker_env, env=env), server)))
                cleanup.callback(pair[-1][1].close)
            for ours, engine in pair:
                yield ours, engine
                engine.close()
