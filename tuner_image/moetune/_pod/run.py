"""Does the task that the operator gave this pod."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from moetune import _console, _tune
from moetune._engines.vllm.workers import WORKERS
from moetune._errors import MoetuneError
from moetune._measure.protocol import Workers
from moetune._models.layers import load_layers
from moetune._pod.report import Reporter
from moetune._pod.task import LAYERS, TASK_VARIABLE, PlanWork, Recordings, Task, TuneWork
from moetune._progress import Progress
from moetune._recording import read_recording, replay_workers
from moetune._schema import explain


def run_task() -> None:
    try:
        task = Task.model_validate_json(os.environ.get(TASK_VARIABLE, ""))
    except ValidationError as error:
        raise MoetuneError(
            f"{TASK_VARIABLE} holds no task for this version of the tuner: {explain(error)}."
        ) from None
    reporter = Reporter(task)
    reporter.start()
    try:
        work = task.work
        output = _plan(work) if isinstance(work, PlanWork) else _tune_shapes(work, reporter)
    except MoetuneError as error:
        reporter.fail(str(error))
        raise
    reporter.finish(output)


def _plan(work: PlanWork) -> str:
    if work.mounted_from and not Path(work.model).is_file():
        raise MoetuneError(f"There is no {work.mounted_from}.")
    layers = load_layers(work.model, work.revision, work.overrides, work.mounted_from)
    output = LAYERS.dump_json(layers).decode()
    print(output)
    return output


def _tune_shapes(work: TuneWork, reporter: Reporter) -> str:
    workers = _replay(work.replay, work) if work.replay else WORKERS
    with _console.showing_progress(replay=work.replay is not None) as show:

        def listener(progress: Progress) -> None:
            show(progress)
            reporter.progress(progress)

        result = _tune.run(
            work.shapes, work.options, _tune.Means(workers, listener, journal=reporter)
        )
    _console.print_result(result)
    folder = Path(tempfile.gettempdir(), "moetune-result")
    result.write(folder)
    print(f"The files are in {folder}.")
    return result.model_dump_json()


def _replay(recordings: Recordings, work: TuneWork) -> Workers:
    paths = sorted(Path(recordings.folder).glob("*"))
    tapes = [read_recording(p) for p in paths if p.name.startswith(f"{recordings.device}.")]
    chosen = []
    for shape in work.shapes:
        # A recording is of one rank, and does not say of how many.
        tape = next((t for t in tapes if t.shape == replace(shape, ranks=1)), None)
        if tape is None:
            raise MoetuneError(f"There is no recording of {shape} for {recordings.device}.")
        chosen.append(replace(tape, shape=shape))
    return replay_workers(work.options, *chosen)
