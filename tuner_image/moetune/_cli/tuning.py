"""The commands that tune a model."""

import json
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moetune._base.errors import MoetuneError
from moetune._base.files import prepare_folder
from moetune._cli import flags
from moetune._cli.option_files import read_candidate, read_search_space, read_traffic
from moetune._cli.server import ServerOptions, with_server_options
from moetune._export.sources import kept_with_model
from moetune._kernel.setup import Routing
from moetune._kernel.shape import Shape
from moetune._output import console, text
from moetune._planning.server_args import ServerArgs, largest_data_size
from moetune._records.headline import advice_of, own_backends
from moetune._records.options import MAX_LORA_SIZE, Effort, Options
from moetune._records.result import Result, result_path
from moetune._records.server import ServerWork
from moetune._records.verdict import choose
from moetune._store.runs import open_store

if TYPE_CHECKING:
    from moetune._tuning.run import RunContext


@with_server_options()
def tune(
    server: ServerOptions,
    out: Annotated[Path, typer.Option(help="The folder for the engine's files and result.json.")],
    tokens: flags.Tokens = None,
    traffic: flags.TrafficOption = None,
    max_loras: Annotated[
        str | None, typer.Option(help="Also tune LoRA, for servers with these --max-loras.")
    ] = None,
    lora_ranks: Annotated[
        str | None, typer.Option(help="Also tune LoRA, for servers with these --max-lora-rank.")
    ] = None,
    kernels: Annotated[bool, typer.Option(help="Also try the plugin's kernels.")] = True,
    decode_kernel: Annotated[
        bool, typer.Option("--decode-kernel", help="Of those, try only the one for a few tokens.")
    ] = False,
    effort: flags.EffortOption = Effort.STANDARD,
    search_space: Annotated[
        Path | None, typer.Option(help="JSON or YAML: a list of configs, or values for each key.")
    ] = None,
    candidate: Annotated[
        Path | None, typer.Option(help="An existing config file, as a candidate to beat.")
    ] = None,
    expert_counts: Annotated[
        Path | None,
        typer.Option(help="JSON, YAML or .npy: how many tokens each expert got in service."),
    ] = None,
    routing: Annotated[
        Routing,
        typer.Option(
            case_sensitive=False,
            help="How tokens spread over experts. A config for one may be slower under the other.",
        ),
    ] = Routing.BOTH,
    time_limit: Annotated[
        str | None, typer.Option(help="When to stop, such as 90s or 20m.")
    ] = None,
    portable: Annotated[
        bool, typer.Option("--portable", help="Write only keys that older vLLM takes too.")
    ] = False,
    store: flags.StoreOption = None,
    ray_address: flags.RayAddress = None,
    replay: Annotated[
        Path | None, typer.Option(help="Search a recording's timings, in place of MODEL and a GPU.")
    ] = None,
) -> None:
    """Find the fastest configs on this machine's GPUs, and write the engine's files."""
    _check_extra()
    from moetune._cli.expert_counts import read_expert_counts
    from moetune._tuning import replay as recordings
    from moetune._tuning import run as tuning

    lora = tuning.lora_of(
        flags.parse_counts("--max-loras", max_loras, MAX_LORA_SIZE),
        flags.parse_counts("--lora-ranks", lora_ranks, MAX_LORA_SIZE),
    )
    if not lora and (adapters := server.args.adapters()):
        lora = tuning.lora_of(adapters[:1], adapters[1:])
    options = tuning.options_of(
        tokens=flags.parse_counts("--tokens", tokens),
        moe_backend=server.args.moe_backend,
        effort=effort,
        search_space=read_search_space(search_space) if search_space else None,
        expert_counts=read_expert_counts(expert_counts) if expert_counts else None,
        routing=routing,
        time_limit=flags.parse_duration(time_limit),
        portable=portable,
        engine=server.args.engine,
        lora=lora,
        kernels=kernels,
        decode_kernel=decode_kernel,
        candidate=read_candidate(candidate) if candidate else None,
    )
    context = tuning.RunContext(ray_address=ray_address)
    if replay is None:
        work = server.work(lora=lora is not None)
    elif server.given("engine", "moe_backend"):
        raise MoetuneError("--replay takes no model or parallelism: a recording has its shape.")
    else:
        recording = recordings.read_recording(replay)
        recordings.refuse_to_replace_measurement(recording, out)
        work = [recording.shape], None
        context = replace(context, workers=recordings.replay_workers(options, recording))
    _run(server.args, *work, options, context, out, store, traffic, as_json=False)


@with_server_options(without=["engine", "ep_size", "fuse_shared_experts", "moe_backend"])
def compare(
    server: ServerOptions,
    configs: Annotated[
        Path | None, typer.Option(help="The folder that `tune` wrote, in place of MODEL.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the tuned files and result.json.")
    ] = None,
    tokens: flags.Tokens = None,
    traffic: flags.TrafficOption = None,
    effort: flags.EffortOption = Effort.STANDARD,
    store: flags.StoreOption = None,
    ray_address: flags.RayAddress = None,
    as_json: flags.AsJson = False,
) -> None:
    """Time tuned Triton beside vLLM's other MoE backends, and recommend one."""
    _check_extra()
    from moetune._tuning import run as tuning

    context = tuning.RunContext(ray_address=ray_address)
    if configs is None:
        counts, work = flags.parse_counts("--tokens", tokens), server.work(lora=False)
        options = tuning.options_of(
            tokens=counts, effort=effort, compare_backends=True, engine=server.args.engine
        )
        _run(server.args, *work, options, context, out, store, traffic, as_json=as_json)
        return
    if server.given() or tokens or store or effort is not Effort.STANDARD:
        raise MoetuneError("--configs takes no model or tuning options: its result.json has them.")
    tuned = Result.read(result_path(configs))
    tuned = tuned.under(read_traffic(traffic, tuned.traffic.ranks)) if traffic else tuned
    if out:
        prepare_folder(out)
    with console.showing_progress(replay=False) as listener:
        result = tuning.compare(tuned, replace(context, listener=listener))
    _finish(result, out, as_json=as_json)


def _run(
    args: ServerArgs,
    shapes: list[Shape],
    server: ServerWork | None,
    options: Options,
    context: "RunContext",
    out: Path | None,
    store: str | None,
    traffic: str | None,
    *,
    as_json: bool,
) -> None:
    from moetune._tuning import checkpoint
    from moetune._tuning import run as tuning

    options.check(shapes)
    weights = read_traffic(traffic, largest_data_size([args]), args)
    if out:
        prepare_folder(out)
    if args.model:
        context = replace(context, earlier=kept_with_model(args.model))
    kept = open_store(store) if store else None
    checkpoint_store = checkpoint.CheckpointFile(out) if out else None
    with console.showing_progress(replay=context.workers is not None) as listener:
        context = replace(context, listener=listener, store=kept, checkpoint_store=checkpoint_store)
        result = tuning.run(shapes, options, context, server).under(weights)
    _finish(result, out, as_json=as_json)
    if checkpoint_store:
        checkpoint_store.remove()
    if kept:
        kept.keep(result)  # Last, so that a store that fails costs nothing else.


def _finish(result: Result, out: Path | None, *, as_json: bool) -> None:
    if out:
        result.write(out)
    if not as_json:
        console.print_result(result)
        return
    shapes = [
        {"shape": asdict(shape_result.shape), "leads": shape_result.standings.leads}
        | shape_result.standings.model_dump()
        for shape_result in result.shapes
        if shape_result.standings
    ]
    verdict = choose(result)
    advice, best = advice_of(verdict), verdict.gains[0]
    gain = {
        "layer": best.layer,
        "over": own_backends(result),
        "needs": [result.engine.backend_flag(name) for name in [best.setup.backend] if name],
        "kernels": best.setup.kernels,
        "without_plugin": verdict.without_plugin and verdict.without_plugin.layer,
    }
    recommended = advice and {
        name: getattr(advice, name) for name in ("backend", "flag", "speedup")
    }
    whole = {
        "environment": asdict(result.environment),
        "recommended": recommended,
        "gain": gain if verdict.is_known else None,
        "summary": " ".join(text.closing(result)),
        "shapes": shapes,
    }
    print(json.dumps(whole, indent=2))


def _check_extra() -> None:
    if missing := [name for name in ("ray", "numpy") if find_spec(name) is None]:
        raise MoetuneError(f"Tuning needs {missing[0]}: install moetune with the extra 'tuner'.")
