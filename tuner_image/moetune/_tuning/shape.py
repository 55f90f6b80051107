"""Tunes one shape: searches, validates the finalists, and builds the shape's result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import median

from moetune._base.errors import MoetuneError
from moetune._base.schema import digest
from moetune._formats.engines import ENGINES
from moetune._kernel.benchmark import Benchmarker, ShapeBenchmarker
from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.setup import Environment, KernelInfo
from moetune._kernel.shape import Shape
from moetune._records.options import DEFAULT_TOKENS, Effort, Options
from moetune._records.shape_result import Row, ShapeResult
from moetune._search.accept.finalists import Selection, select
from moetune._search.bayesian import Search
from moetune._search.refine.refinements import refinements_for
from moetune._search.space import candidates
from moetune._search.timings import SearchTimings
from moetune._tuning.hooks import CUT_SHORT, SearchHooks
from moetune._tuning.lora import tune_lora

_BUDGETS = {Effort.QUICK: 48, Effort.STANDARD: 90}
_TOO_NOISY = 0.02
# Left out of a fingerprint while they are unset, so that runs from before them are still found.
_OPTIONAL = {"shared_experts", "down_block_shape", "joined_lora", "lora", "candidate"}


def fingerprint(environment: Environment, shape: Shape, options: Options) -> str:
    # A run that a time limit cut short is never reused, and one that it did not is the same.
    later_steps = {"compare_backends", "verify", "kernels", "verify_kernels", "decode_kernel"}
    asked = options.model_dump(exclude={"time_limit", "engine", *later_steps})
    parts = (
        {k: v for k, v in d.items() if v or k not in _OPTIONAL} for d in (asdict(shape), asked)
    )
    return digest(environment, *parts)


def tune_shape(
    benchmarker: ShapeBenchmarker, shape: Shape, options: Options, hooks: SearchHooks
) -> ShapeResult:
    hooks.report(0.05, f"loading on {benchmarker.environment.device_name}")
    spec = options.benchmark_spec(shape, options.tokens or DEFAULT_TOKENS)
    kernel_info = benchmarker.load(spec)
    steps = kernel_info.down.baseline.starts if kernel_info.down else ()
    if options.portable:
        kernel_info = replace(kernel_info, optional_keys=(), takes_small_tiles=False, down=None)
    if options.search_space:
        kernel_info = replace(kernel_info, heuristic=None)
    usual = kernel_info.grid.tokens if kernel_info.grid else DEFAULT_TOKENS
    tokens = options.tokens or usual
    keys = sorted({*usual, *tokens})

    timings = hooks.resume("", tokens)
    user_candidates = _user_candidates(options, kernel_info, tokens)
    _search(benchmarker, shape, options, kernel_info, timings, user_candidates, hooks)
    hooks.report(0.85, "validating the finalists against the engine's own configs")
    by_tokens, selections = select(
        benchmarker,
        timings,
        kernel_info.baseline,
        keys,
        steps,
        probe_edges=kernel_info.grid is None,
        user_candidates=user_candidates,
        recorded=bool(spec.expert_counts),
    )
    downs = kernel_info.down.table(by_tokens, keys) if kernel_info.down else {}
    lora = []
    for adapters in options.lora.adapters if options.lora else ():
        hooks.report(0.9, f"tuning the LoRA kernels for {adapters}")
        own = replace(spec, adapters=adapters)
        lora.append(tune_lora(benchmarker, own, keys, options.effort, hooks.has_time))

    return ShapeResult(
        shape=shape,
        file=ENGINES[options.engine].file_name(shape, benchmarker.environment.device_name),
        fingerprint=fingerprint(benchmarker.environment, shape, options),
        baseline=kernel_info.baseline_source,
        backend=kernel_info.backend,
        configs_tried=len(timings.tried),
        dropped=Counter(reason.partition(":")[0][:80] for reason in timings.dropped.values()),
        warnings=_warnings(kernel_info, selections, hooks.has_run_out),
        rows=tuple(
            Row(
                tokens=selection.tokens,
                before_us=round(selection.before_us, 2),
                after_us=round(selection.after_us, 2),
                floor_us=_roofline(kernel_info, timings, selection),
                before=kernel_info.baseline.at(selection.tokens).settings(),
                after=by_tokens.at(selection.tokens).settings(),
                down=dict(by_tokens.at(selection.tokens).down) or None,
                candidate_us=selection.users_us and round(selection.users_us, 2),
            )
            for selection in selections
        ),
        configs={count: config.settings() for count, config in by_tokens.table(keys).items()},
        down_configs={count: config.settings() for count, config in downs.items()},
        lora=tuple(lora),
    )


def _roofline(
    kernel_info: KernelInfo, timings: SearchTimings, selection: Selection
) -> float | None:
    """Return the roofline at a token count, unless a measurement has beaten it."""
    us = kernel_info.rooflines.get(selection.tokens)
    return None if us and (selection.after_us < us or timings.beats(selection.tokens, us)) else us


def _user_candidates(
    options: Options, kernel_info: KernelInfo, tokens: Sequence[int]
) -> dict[int, Config]:
    """Return the config that the user's candidate gives at each token count, if it can run."""
    if not options.candidate:
        return {}
    table = {count: kernel_info.adapt(settings) for count, settings in options.candidate.items()}
    at = ConfigByTokens.nearest(table).at
    return {count: at(count) for count in tokens if _can_run(at(count), kernel_info)}


def _can_run(config: Config, kernel_info: KernelInfo) -> bool:
    if kernel_info.grid:
        return config in kernel_info.grid.configs
    return config.block_k <= (kernel_info.max_block_k or config.block_k)


def _search(
    benchmarker: Benchmarker,
    shape: Shape,
    options: Options,
    kernel_info: KernelInfo,
    timings: SearchTimings,
    user_candidates: dict[int, Config],
    hooks: SearchHooks,
) -> None:
    """Run the search, which adds to `timings`."""
    space = _space(shape, options, kernel_info)
    budget = _BUDGETS.get(options.effort, len(space))
    prune = options.search_space is None
    search = Search(
        benchmarker, shape, kernel_info, space, timings, prune=prune, given=user_candidates
    )
    if timings.tried:
        hooks.report(0.1, f"resuming after {len(timings.tried)} configs")
    most = min(budget, len(space))
    go_on = hooks.watch("", timings, lambda: 0.1 + 0.7 * min(len(timings.tried) / most, 1))
    refinements = refinements_for(shape, options, kernel_info, space, timings)
    search.run(budget, refinements.values(), go_on)
    hooks.save("", timings)


def _space(shape: Shape, options: Options, kernel_info: KernelInfo) -> list[Config]:
    given = options.search_space
    if kernel_info.grid and given is None:
        return list(kernel_info.grid.configs)
    if given and given.configs:
        listed = list(map(Config.from_settings, given.configs))
    else:
        baseline = [config for _, config in kernel_info.baseline.steps]
        values = given.values if given else None
        listed = candidates(
            shape, kernel_info.shared_memory, values, baseline, kernel_info.warp_size
        )
    adapted = dict.fromkeys(kernel_info.adapt(config.settings()) for config in listed)
    if not (space := [config for config in adapted if _can_run(config, kernel_info)]):
        where = "is in the recording" if kernel_info.grid else "fits this GPU and these weights"
        raise MoetuneError(f"No config of the search space {where}.")
    return space


def _warnings(
    kernel_info: KernelInfo, selections: Sequence[Selection], cut_short: bool
) -> tuple[str, ...]:
    warnings = []
    if kernel_info.shared_with:
        warnings.append(f"The GPU is shared: {kernel_info.shared_with}. Timings may be off.")
    if (noise := median(selection.noise for selection in selections)) > _TOO_NOISY:
        warnings.append(f"The GPU is too noisy to judge small gains: timings vary by {noise:.0%}.")
    if cut_short:
        warnings.append(CUT_SHORT)
    return tuple(warnings)
