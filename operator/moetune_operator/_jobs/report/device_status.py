"""Builds the status of one of a job's devices."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean

from moetune._records.backend_comparison import leads_text
from moetune._records.headline import advice_of, own_backends, slower
from moetune._records.result import Result
from moetune._records.verdict import Verdict
from moetune._records.verification import Step
from moetune_operator._jobs.publish.setups import Setups
from moetune_operator._jobs.report.effective import effective, headline, joined, why_no_plugin
from moetune_operator._jobs.tune.run_selection import DeviceOutcome
from moetune_operator._resource.status import (
    DeviceStatus,
    EarlierRun,
    Gain,
    LoraSpeedup,
    NextImage,
    Speedup,
    StepTime,
    timestamp,
)
from moetune_operator._runtime.actions import one_line


def next_images(by_image: Mapping[str, Sequence[DeviceOutcome]], setups: Setups) -> list[NextImage]:
    return [
        NextImage(image=image, devices=tuple(device_status(each, setups) for each in outcomes))
        for image, outcomes in by_image.items()
    ]


def device_status(outcome: DeviceOutcome, setups: Setups) -> DeviceStatus:
    state = outcome.state
    earlier = (
        EarlierRun(
            run=run.id,
            image=run.images[0],
            created=timestamp(run.result.created),
            speedup=round(run.result.speedup, 3),
        )
        for run in outcome.earlier
    )
    status = DeviceStatus(
        name=outcome.name,
        phase=state.phase,
        reason=state.reason,
        message=joined(state.message, state.note),
        progress=state.percent,
        job=state.batch_job,
        job_namespace=outcome.job_namespace,
        earlier_runs=tuple(earlier) or None,
    )
    if (run := outcome.run) is None:
        return status
    verdict, apply = setups.of(run), setups.apply
    result, alone, kernels = verdict.result, {outcome.name: verdict}, _kernels(verdict)
    env = result.environment
    versions = {
        env.engine: env.engine_version,
        "triton": env.triton_version,
        "torch": env.torch_version,
    }
    backends = dict.fromkeys(part.backend.name for part in result.shapes if part.backend)
    origin = "Taken from an earlier run." if run.reused else ""
    facts = {
        "message": joined(
            state.message or headline(alone, effective(alone, (), setups.why_off), apply, origin),
            state.note,
        ),
        "device_name": env.device_name,
        "versions": {name: one_line(version) for name, version in versions.items()},
        "run": run.id,
        "replay": result.replay,
        "files": tuple(run.files),
        "address": state.address,
        "gain": _gain(verdict) if verdict.is_known else None,
        "setup": verdict.winner and verdict.winner.setup.name,
        "kernels": kernels if apply.plugin or verdict.with_plugin else None,
        "decode_kernel": kernels if apply.decode_kernel else None,
        "speedup": Speedup(mean=round(result.speedup, 3), best=round(result.best_speedup, 3)),
        "shapes_from": result.planning and result.planning.source,
        "backend": one_line(", ".join(backends)) or None,
        "recommended_flag": advice.flag if (advice := advice_of(verdict)) else None,
        "comparison": _comparison(result),
        "lora": _lora(result),
    }
    return status.model_copy(update=facts)


def _gain(verdict: Verdict) -> Gain:
    """Describe the set-up that pods get if it has the plugin, or else the best that has none."""
    result, plugin, plain = verdict.result, verdict.with_plugin, verdict.without_plugin
    best = next(each for each in verdict.gains if not each.setup.kernels)
    gain = plugin if plugin and plugin is verdict.winner else best
    backend, timed = gain.setup.backend, gain.setup.verifications[:1]
    problems = (each.doubt(result.traffic) for each in timed if not (each.steps or backend))
    notes = [slower(result, gain), *(str(each.scope) for each in timed)]
    notes += [f"Not verified: {problem}." for problem in problems]
    return Gain(
        layer=f"{gain.layer:.2f}x",
        step=None if gain.step is None else f"{gain.step:.2f}x",
        with_plugin=f"{plugin.layer:.2f}x" if plugin else None,
        without_plugin=f"{plain.layer if plain else 1:.2f}x" if plugin else None,
        over=one_line(own_backends(result)),
        needs=(result.engine.backend_flag(backend),) if backend else None,
        not_applied=one_line(gain.obstacle) if gain.obstacle and gain.layer > 1 else None,
        note=joined(*notes) or None,
        steps=tuple(_step(step) for each in timed for step in each.steps) or None,
    )


def _step(step: Step) -> StepTime:
    return StepTime(**dict(step) | {"verdict": step.outcome})


def _kernels(verdict: Verdict) -> str:
    if (why := why_no_plugin(verdict)) or not verdict.winner:
        return one_line(f"Not used, since {why}.")
    result = verdict.result
    tables = (each.plugin for each in result.tables_of(verdict.winner.setup) if each.plugin)
    return joined(*(f"Used: {each.for_plugin(result.environment).summary()}." for each in tables))


def _comparison(result: Result) -> str | None:
    sentences = [
        f"{part.shape}: {leads_text(part.standings.leads)}."
        for part in result.shapes
        if part.standings
    ]
    return joined(*sentences) or None


def _lora(result: Result) -> tuple[LoraSpeedup, ...] | None:
    """Return the LoRA speed-up of each adapter count and rank, as the mean over all shapes."""
    speedups = (
        LoraSpeedup(
            **alike[0].adapters._asdict(),
            mean=round(geometric_mean(each.speedup() for each in alike), 3),
            with_plugin=round(geometric_mean(each.speedup(plugin=True) for each in alike), 3),
        )
        for alike in zip(*(part.lora for part in result.shapes), strict=True)
    )
    return tuple(speedups) or None
