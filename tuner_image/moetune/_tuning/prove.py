"""Verifies a tuning's fastest set-ups on the whole engine, for the tuning's result."""

import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from moetune._base.errors import MoetuneError
from moetune._base.progress import Listener, Progress
from moetune._kernel.protocol import Workers
from moetune._planning.server_args import ServerArgs, largest_data_size
from moetune._records.backend_comparison import MAX_REASON, TRITON
from moetune._records.gain import gain_of
from moetune._records.result import Result
from moetune._records.server import ServerWork, unpack
from moetune._records.traffic import PRESETS, Traffic
from moetune._records.verification import DECODE_BATCHES, PREFILL_TOKENS, Step, Verification
from moetune._tuning.latency import Comparison
from moetune._tuning.verify_server import Server, Setup, verify

_RUNS = 2
_NO_MODEL = "it needs the model's config, and the server's types as flags"


def prove(
    result: Result, server: ServerWork | None, workers: Workers, listener: Listener
) -> Result:
    """Add a verification for each layout and each set-up that wins under some traffic.

    A server's traffic may change, or be known only later. So it does not decide what is verified.
    """
    layouts = {f: ServerArgs.parse(result.engine.name, f) for f in (server.flags if server else ())}
    ranks = largest_data_size(layouts.values())
    forms = product((result, result.without_decode()), PRESETS)
    gains = (gain_of(each.under(Traffic(kind=kind, ranks=ranks))) for each, kind in forms)
    winners = dict.fromkeys((g.backend, g.decode_kernel) for g in gains if g and g.layer > 1)
    if server is None or not server.packed_files:
        failed = (Verification(backend=b, decode_kernel=d, problem=_NO_MODEL) for b, d in winners)
        return result.model_copy(update={"verifications": tuple(failed)})

    def report(progress: Progress) -> None:
        listener(Progress(percent=98, text=f"timing the whole engine: {progress.text}"))

    files, verifications = unpack(server.packed_files), []
    with tempfile.TemporaryDirectory() as folder:
        for flags, (backend, decode) in product(server.flags, winners):
            # The image may have the plugin already, so only its file tells the two apart.
            (result if decode else result.without_decode()).write(folder)
            layout = Server(files, layouts[flags])
            setup = Setup(Path(folder) if backend in (None, TRITON) else None, backend, decode)
            found: dict[str, object]
            try:
                steps = DECODE_BATCHES, PREFILL_TOKENS
                outcome = verify(layout, setup, *steps, _RUNS, report, workers)
                found = {"steps": _steps(outcome.comparisons), "scope": outcome.scope}
                found["output_error"] = outcome.output_error
                found["site_packages"] = outcome.site_packages[:MAX_REASON] if decode else ""
            except MoetuneError as error:
                found = {"problem": str(error)[:MAX_REASON]}
            known = {"flags": flags, "backend": backend, "decode_kernel": decode}
            verifications.append(Verification.model_validate(known | found))
    return result.model_copy(update={"verifications": tuple(verifications)})


def _steps(comparisons: Sequence[Comparison]) -> list[Step]:
    """Return the wall clock's times. Where those cannot tell, the GPU's clock gives the verdict."""
    on_gpu = {(each.phase, each.size): each.verdict for each in comparisons if each.clock == "GPU"}
    return [
        Step.model_validate(
            {
                "phase": each.phase,
                "size": each.size,
                "before_ms": round(each.without.median_ms, 4),
                "after_ms": round(each.tuned.median_ms, 4),
                "verdict": on_gpu.get((each.phase, each.size), each.verdict)
                if each.verdict == "within noise"
                else each.verdict,
            }
        )
        for each in comparisons
        if each.clock == "wall"
    ]
