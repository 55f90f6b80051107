"""Verifies a tuning's fastest set-ups on the whole engine, for the tuning's result."""

import tempfile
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
from moetune._records.verification import MAX_OUTPUT_ERROR, Verification, why_no_room_for_plugin
from moetune._tuning.engine_plan import EnginePlan, Server, Sizes
from moetune._tuning.verify_server import Outcome, Setup, verify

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
    verifications = []
    with tempfile.TemporaryDirectory() as folder:
        setups = _winners(result, server, largest_data_size(layouts), Path(folder))
        files = unpack(server.packed_files) if server and server.packed_files else {}
        if not files:
            verifications = [_record((), setup, _NO_MODEL) for setup in setups]
        for args in layouts if files and setups else ():
            layout = Server(files, args)
            try:
                found = verify(layout, setups, Sizes(), _STARTS, report, workers, _why_useless)
            except MoetuneError as error:
                found = [error] * len(setups)
            flags = args.words(with_step=True)
            verifications += [_record(flags, *each) for each in zip(setups, found, strict=True)]
    return result.model_copy(update={"verifications": tuple(verifications)})


def _winners(result: Result, server: ServerWork | None, ranks: int, folder: Path) -> list[Setup]:
    """Return the set-ups that a job could give, with their files written under `folder`."""
    # The image may have the plugin already, so only its file tells the two forms apart.
    forms = {True: result, False: result.without_decode()}
    for decode, form in forms.items():
        form.write(folder / str(decode))
    kinds = product(forms.values(), (Traffic(kind=kind, ranks=ranks) for kind in PRESETS))
    gains = (gain for form, traffic in kinds if (gain := gain_of(form.under(traffic))))
    may_pin = result.options.moe_backend == "auto" and (server is None or server.may_add_flag)
    setups = (
        Setup(
            folder / str(gain.decode_kernel) if gain.backend in (None, TRITON) else None,
            gain.backend,
            gain.decode_kernel,
        )
        for gain in gains
        if gain.layer > 1 and (may_pin or not gain.backend)
    )
    return list(dict.fromkeys(setups))


def _why_useless(setup: Setup, plan: EnginePlan) -> str | None:
    """Return why no timing of this engine could prove a set-up. Files alone need no proof."""
    if not (setup.backend or setup.decode_kernel):
        return None
    has_ranks = plan.arguments.get("data_parallel_size", 1) > 1
    if setup.decode_kernel and (has_ranks or plan.arguments.get("enable_lora")):
        return "the decode kernel takes neither data parallelism nor LoRA"
    if setup.decode_kernel and (why := why_no_room_for_plugin(plan.settings.site_packages)):
        return why
    # Only under data parallelism is it sure that the other ranks will be absent.
    is_replaced = has_ranks and plan.scope.replaced_all_to_all
    return plan.scope.model_copy(update={"replaced_all_to_all": is_replaced}).doubt


def _record(flags: tuple[str, ...], setup: Setup, found: Outcome | MoetuneError) -> Verification:
    known = Verification(flags=flags, backend=setup.backend, decode_kernel=setup.decode_kernel)
    if isinstance(found, MoetuneError):
        return known.model_copy(update={"problem": str(found)[:MAX_REASON]})
    facts = {
        "steps": found.steps,
        "scope": found.scope,
        "output_error": found.output_error,
        "output_limit": MAX_OUTPUT_ERROR,
        "site_packages": found.site_packages[:MAX_REASON] if setup.decode_kernel else "",
    }
    return known.model_copy(update=facts)
