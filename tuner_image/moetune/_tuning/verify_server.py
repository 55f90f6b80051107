"""Times the whole engine with and without the files. The MoE layer is only part of a step."""

import json
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles
from typing import Any, Literal, Self

from moetune._base.errors import MoetuneError
from moetune._base.progress import Listener, Progress
from moetune._base.schema import Record
from moetune._formats.vllm import ENGINE, FOLDER_VARIABLE, loaded_files
from moetune._kernel.protocol import WorkerFactory
from moetune._planning.source import describe
from moetune._runner.process import START_SECONDS, EngineProcess
from moetune._runner.ray_runtime import local_worker_env

_SERVER = WorkerFactory(f"{ENGINE.worker_package}.start", "start_server")


class Latency(Record):
    median_ms: float
    quartiles_ms: tuple[float, float]
    run_medians_ms: tuple[float, ...]
    margin_ms: float  # how far chance may have moved the median

    @classmethod
    def of(cls, runs: Sequence[Sequence[float]]) -> Self:
        steps, medians = [ms for run in runs for ms in run], tuple(map(median, runs))
        low, middle, high = quantiles(steps)
        # At about 95%: a box plot's notch for the steps, and Student's t for two engine starts.
        margin = 1.58 * (high - low) / len(steps) ** 0.5 + 1.5 * (max(medians) - min(medians))
        if len(runs) == 1:  # Nothing shows how much starts differ.
            margin = max(high - middle, middle - low)
        return cls(
            median_ms=middle, quartiles_ms=(low, high), run_medians_ms=medians, margin_ms=margin
        )

    def is_below(self, other: "Latency") -> bool:
        return self.median_ms + self.margin_ms < other.median_ms - other.margin_ms


class Comparison(Record):
    phase: str
    size: int  # the batch, or the prompt's length
    clock: str  # "wall" for the whole step, or "GPU" for the model's pass in it
    without: Latency
    tuned: Latency
    speedup: float
    verdict: Literal["faster", "slower", "within noise"]

    @classmethod
    def of(cls, phase: str, size: int, clock: str, without: Latency, tuned: Latency) -> Self:
        faster, slower = tuned.is_below(without), without.is_below(tuned)
        return cls(
            phase=phase,
            size=size,
            clock=clock,
            without=without,
            tuned=tuned,
            speedup=without.median_ms / tuned.median_ms,
            verdict="faster" if faster else "slower" if slower else "within noise",
        )


def verify(
    model: str,
    configs: Path,
    arguments: Mapping[str, Any],
    batches: Sequence[int],
    prompts: Sequence[int],
    runs: int,
    listener: Listener,
    server: WorkerFactory = _SERVER,
) -> list[Comparison]:
    folder = configs.resolve()
    if not any(folder.glob("E=*.json")):
        raise MoetuneError(f"{configs} holds no config files.")
    steps = dict.fromkeys([("decode", n) for n in batches] + [("prefill", n) for n in prompts])
    if not steps:
        raise MoetuneError("There is nothing to time: give --decode or --prefill.")
    times: dict[tuple[str, int, str], dict[bool, list[list[float]]]] = {}
    # The files come first, to learn soon if they are ignored. Then the sides alternate, against
    # drift.
    order = [
        tuned for run in range(runs) for tuned in ((False, True) if run % 2 else (True, False))
    ]
    with _as_folder(model) as source, closing(_engines(server, folder, order)) as engines:
        for index, (tuned, engine) in enumerate(engines):
            text = f"vLLM {'with' if tuned else 'without'} the files"
            listener(Progress(percent=100 * index // len(order), text=text))
            engine.call(
                "start", source, arguments, batches, prompts, timeout_seconds=4 * START_SECONDS
            )
            for phase, size in steps:
                for clock, step_ms in engine.call(
                    phase, size, timeout_seconds=START_SECONDS
                ).items():
                    if step_ms:  # A model may run in a way that the GPU's clock does not see.
                        sides = times.setdefault((phase, size, clock), {False: [], True: []})
                        sides[tuned].append(step_ms)
            if tuned and not any(Path(p).parent == folder for p in loaded_files(engine.log())):
                raise MoetuneError(
                    f"vLLM loaded no file from {configs}. They are for another shape or GPU, "
                    "or its backend ignores them: see --tp and --moe-backend triton."
                )
    return [
        Comparison.of(*step, Latency.of(sides[False]), Latency.of(sides[True]))
        for step, sides in times.items()
    ]


def _engines(
    server: WorkerFactory, folder: Path, order: Sequence[bool]
) -> Generator[tuple[bool, EngineProcess], None, None]:
    """Yield the engines' processes, each after the last has freed the GPU.

    They are started in pairs, which import vLLM at the same time.
    """
    worker_env = local_worker_env()
    with ExitStack() as cleanup:
        cleanup.callback(worker_env.clean_up)
        for at in range(0, len(order), 2):
            pair = []
            for tuned in order[at : at + 2]:
                env = {**worker_env.env, FOLDER_VARIABLE: str(folder) if tuned else None}
                pair.append((tuned, EngineProcess(replace(worker_env, env=env), server)))
                cleanup.callback(pair[-1][1].close)
            for tuned, engine in pair:
                yield tuned, engine
                engine.close()


@contextmanager
def _as_folder(model: str) -> Iterator[str]:
    """Yield the model as a hub name or a folder, since vLLM takes no single file."""
    description = describe(model)
    if not Path(model).is_file():
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        for name, content in description.files.items():
            Path(folder, name).write_text(json.dumps(content))
        yield folder
