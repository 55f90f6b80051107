"""Does the task that the operator gave this pod."""

import os
import ssl
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from moetune._base.errors import (
    DenseModelError,
    EngineError,
    MoetuneError,
    NothingToTuneError,
    NothingToTuneOnGpuError,
    UnreachableError,
    UnsureError,
)
from moetune._base.progress import Progress
from moetune._base.schema import explained
from moetune._cli.task_reporter import Reporter
from moetune._export.sources import kept_with_model
from moetune._formats.engines import ENGINES, EngineName
from moetune._kernel.layer import Layer
from moetune._kernel.protocol import Workers
from moetune._output import console
from moetune._planning.layers import read_model
from moetune._planning.source import describe
from moetune._records.server import MAX_PACKED, pack
from moetune._records.task import (
    CAUSE,
    LAYERS,
    MODEL_FILES,
    OUTPUT,
    SKIPPED,
    TASK_VARIABLE,
    PlanWork,
    Recordings,
    Task,
    TuneWork,
)
from moetune._runner.process import engine_python
from moetune._runner.ray_runtime import local_worker_env
from moetune._tuning.replay import read_recording, replay_workers
from moetune._tuning.run import RunContext, run


def run_task() -> None:
    with explained(f"{TASK_VARIABLE} holds no task for this version of the tuner:"):
        task = Task.from_variables(os.environ)
    reporter = Reporter(task)
    reporter.start()
    try:
        work = task.work
        report = _plan(work) if isinstance(work, PlanWork) else _tune_shapes(work, reporter)
    except NothingToTuneOnGpuError as error:
        print(error)
        report = {SKIPPED: str(error)}
    except MoetuneError as error:
        reporter.fail(str(error))
        if isinstance(error, UnreachableError):  # The exit code makes the Job try again.
            raise EngineError(str(error)) from None
        raise
    reporter.finish(report)


def _plan(work: PlanWork) -> dict[str, str]:
    if work.mounted_from and not Path(work.model).exists():
        raise MoetuneError(f"There is no {work.mounted_from}.")
    _trust(work)
    description, name = describe(work.model, work.revision), work.mounted_from or work.model
    report, layers = {}, list[Layer]()
    try:
        layers, _ = read_model(description, work.overrides, name, work.flags)
    except (UnsureError, DenseModelError, NothingToTuneError) as error:
        report = {SKIPPED: str(error), CAUSE: type(error).__name__}
    report[OUTPUT] = LAYERS.dump_json(layers).decode()
    print(*report.values(), sep="\n")
    if len(packed := pack(description.files)) <= MAX_PACKED:
        report[MODEL_FILES] = packed
    return report


def _trust(work: PlanWork) -> None:
    """Trust the given certificate authorities, and the system's, as a mirror may redirect."""
    if not (work.authorities or work.authorities_file):
        return
    try:
        own = Path(work.authorities_file).read_bytes() if work.authorities_file else b""
    except FileNotFoundError:
        raise MoetuneError("model.hub.caConfigMapRef names no ConfigMap with that key.") from None
    # PEM is ASCII, so this drops only a BOM, the other half of UTF-16, or part of a comment.
    joined = b"\n".join([own, work.authorities.encode(), b""])
    given = joined.replace(b"\0", b"").decode("ascii", "ignore")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=given)
    except ssl.SSLError:
        raise MoetuneError("The hub's certificate authority is no certificate in PEM.") from None
    system = ssl.get_default_verify_paths().cafile
    bundle = Path(tempfile.gettempdir(), "authorities.pem")
    bundle.write_bytes(given.encode() + (Path(system).read_bytes() if system else b""))
    os.environ["SSL_CERT_FILE"] = os.environ["REQUESTS_CA_BUNDLE"] = str(bundle)


def check_engine(engine: EngineName) -> None:
    """Raise if the image has no such engine. This is quick, so a wrong image frees its GPU soon."""
    env = {k: v for k, v in {**os.environ, **local_worker_env().env}.items() if v is not None}
    code = f"import importlib.util as u; print(u.find_spec('{engine}') is None)"
    found = subprocess.run([engine_python(), "-P", "-c", code], env=env, capture_output=True)
    if found.stdout.endswith(b"True\n"):
        raise MoetuneError(
            f"The image has no {ENGINES[engine].title} for its {engine_python()}. "
            "Name the image that serves."
        )


def _tune_shapes(work: TuneWork, reporter: Reporter) -> dict[str, str]:
    if not work.replay:
        check_engine(work.options.engine)
    workers = _replay(work.replay, work) if work.replay else None
    earlier = kept_with_model(work.model_folder) if work.model_folder else ()
    with console.showing_progress(replay=work.replay is not None) as show:

        def listener(progress: Progress) -> None:
            show(progress)
            reporter.progress(progress)

        context = RunContext(workers, listener, checkpoint_store=reporter, earlier=earlier)
        result = run(work.shapes, work.options, context, work.server)
    console.print_result(result)
    folder = Path(tempfile.gettempdir(), "moetune-result")
    result.write(folder)
    print(f"The files are in {folder}.")
    return {OUTPUT: result.model_dump_json()}


def _replay(source: Recordings, work: TuneWork) -> Workers:
    paths = sorted(Path(source.folder).glob("*"))
    recordings = [read_recording(p) for p in paths if p.name.startswith(f"{source.device}.")]
    chosen = []
    for shape in work.shapes:
        # A recording is of one rank, and does not say of how many.
        recording = next(
            (each for each in recordings if each.shape == replace(shape, ranks=1)), None
        )
        if recording is None:
            raise MoetuneError(f"There is no recording of {shape} for {source.device}.")
        chosen.append(replace(recording, shape=shape))
    return replay_workers(work.options, *chosen)
