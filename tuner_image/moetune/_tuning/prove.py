"""Verifies a tuning's fastest set-ups on the whole engine, for the tuning's result."""

import tempfile
from collections import defaultdict
from pathlib import Path

from moetune._base.errors import MoetuneError
from moetune._base.files import prepare_folder, write_text
from moetune._base.progress import Listener, Progress
from moetune._kernel.protocol import Workers
from moetune._planning.server_args import ServerArgs, largest_data_size
from moetune._records.backend_comparison import MAX_REASON
from moetune._records.result import Result, Setup
from moetune._records.server import ServerWork, unpack
from moetune._records.traffic import PRESETS, Traffic
from moetune._records.verdict import choose
from moetune._records.verification import MAX_OUTPUT_ERROR, Verification, why_no_room_for_plugin
from moetune._tuning.engine_plan import EnginePlan, Server, Sizes
from moetune._tuning.verify_server import Change, Outcome, verify

# The stock engine runs first and last, which shows how much starts differ. Each set-up runs once.
_STARTS = 2, 1
_NO_MODEL = MoetuneError("it needs the model's config, and the server's types as flags")


def prove(
    result: Result, server: ServerWork | None, workers: Workers, listener: Listener
) -> Result:
    """Add a verification for each layout and each set-up that wins under some traffic.

    A server's traffic may change, or be known only later. So it does not decide what is verified.
    """

    def report(progress: Progress) -> None:
        listener(Progress(percent=98, text=f"the whole engine: {progress.text}"))

    layouts = [ServerArgs.parse(result.engine.name, f) for f in (server.flags if server else ())]
    verified: dict[str, list[Verification]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        setups = _winners(result, largest_data_size(layouts))
        changes = [_written(result, each, Path(folder, each.name)) for each in setups]
        files = unpack(server.packed_files) if server and server.packed_files else {}
        for setup in () if files else setups:
            verified[setup.name].append(_record((), setup, _NO_MODEL))
        for args in layouts if files and setups else ():
            layout = Server(files, args)
            try:
                found = verify(layout, changes, Sizes(), _STARTS, report, workers, _why_useless)
            except MoetuneError as error:
                found = [error] * len(setups)
            for setup, each in zip(setups, found, strict=True):
                verified[setup.name].append(_record(args.words(with_step=True), setup, each))
    return result.with_verifications(verified)


def _winners(result: Result, ranks: int) -> list[Setup]:
    """Return the set-ups that a job could give, also to pods that take no flag or no plugin."""
    options = result.options
    plugin = options.verify_kernels or options.decode_kernel
    # A job that wants the plugin and may add a flag has compared the backends.
    flag = options.moe_backend == "auto" and (options.compare_backends or not plugin)
    verdicts = [choose(result, Traffic(kind=kind, ranks=ranks)) for kind in PRESETS]
    best = (
        verdict.best(flag=may_pin, plugin=may_plug)
        for may_pin, may_plug in ((flag, plugin), (flag, False), (False, plugin))
        for verdict in verdicts
        if plugin or may_pin == flag
    )
    return list(dict.fromkeys(each.setup for each in best if each and each.layer > 1))


def _written(result: Result, setup: Setup, folder: Path) -> Change:
    """Write just the set-up's files, since the image may have the plugin already."""
    prepare_folder(folder)
    for name, text in (files := result.files(setup)).items():
        write_text(folder / name, text)
    reads = bool(files) and result.is_read_with(setup)
    return Change(folder if files else None, setup.backend, bool(setup.kernels), reads)


def _why_useless(setup: Change, plan: EnginePlan) -> str | None:
    """Return why no timing of this engine could prove a set-up. Files alone need no proof."""
    if not (setup.backend or setup.plugin):
        return None
    has_ranks = plan.arguments.get("data_parallel_size", 1) > 1
    if setup.plugin and (has_ranks or plan.arguments.get("enable_lora")):
        return "the plugin takes neither data parallelism nor LoRA"
    if setup.plugin and (why := why_no_room_for_plugin(plan.settings.site_packages)):
        return why
    # Only under data parallelism is it sure that the other ranks will be absent.
    is_replaced = has_ranks and plan.scope.replaced_all_to_all
    return plan.scope.model_copy(update={"replaced_all_to_all": is_replaced}).doubt


def _record(flags: tuple[str, ...], setup: Setup, found: Outcome | MoetuneError) -> Verification:
    known = Verification(flags=flags)
    if isinstance(found, MoetuneError):
        return known.model_copy(update={"problem": str(found)[:MAX_REASON]})
    facts = {
        "steps": found.steps,
        "scope": found.scope,
        "output_error": found.output_error,
        "output_limit": MAX_OUTPUT_ERROR,
        "site_packages": found.site_packages[:MAX_REASON] if setup.kernels else "",
    }
    return known.model_copy(update=facts)
