"""Works out how to start a server's engine on this GPU, and which steps it can take."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moetune._base.errors import MoetuneError
from moetune._formats.arguments import Role
from moetune._kernel.engine_steps import (
    DECODE_STEPS,
    DEFAULT_ALL_TO_ALL,
    WARM_UP,
    EngineSettings,
    steps_to_start,
)
from moetune._kernel.model_files import write_configs
from moetune._kernel.protocol import WorkerFactory
from moetune._planning.drafts import with_local_draft, without_speculation
from moetune._planning.server_args import ServerArgs
from moetune._records.verification import CONTEXT, DECODE_BATCHES, PREFILL_TOKENS, Scope
from moetune._runner.process import EngineProcess
from moetune._runner.ray_runtime import local_worker_env
from moetune._tuning.fewer_layers import layer_count, layers_that_fit, with_layers

_BUDGET = 8192  # tokens in one step, unless a prompt needs more
_UNKNOWN = EngineSettings("", (), 2**31, 1, "")
# With one of these among the user's further arguments, the engine may want other graphs.
_OF_GRAPHS = ("compilation", "cudagraph", "spec", "eager", "optimization", "performance")


@dataclass(frozen=True)
class Server:
    files: Mapping[str, Any]  # the configs of the model, and of any draft model
    args: ServerArgs
    more: Mapping[str, Any] = field(default_factory=dict)  # further arguments of the engine's class
    name: str | None = None  # to start the model by, in place of its configs
    layers: int | None = None  # to run. The default is all that fit.


@dataclass(frozen=True)
class Sizes:
    """The steps to time."""

    batches: Sequence[int] = DECODE_BATCHES
    prompts: Sequence[int] = PREFILL_TOKENS
    context: int = CONTEXT  # the tokens that each decoding sequence already has


@dataclass(frozen=True)
class EnginePlan:
    model: str  # its name or folder
    arguments: Mapping[str, Any]  # of the engine's class
    sizes: Sizes  # cut to the longest sequence that the model takes
    scope: Scope
    settings: EngineSettings
    # For each backend that was asked about: why its flag cannot be compared with the server.
    refusals: Mapping[str, str]


def plan_engine(
    server: Server,
    sizes: Sizes,
    backends: Collection[str],
    asker: WorkerFactory | None,
    folder: Path,
) -> EnginePlan:
    """Ask the engine about the server, and write the model's configs into `folder`.

    All starts use that one folder, since vLLM keeps what it has compiled by the model's path.
    """
    args, left_out = server.args, server.args.unknown_of_step()
    if with_local_draft(args, server.files) is None:
        args, left_out = without_speculation(args), [*left_out, "the draft model"]
    asked = with_local_draft(args, server.files) or args
    whole, count, settings, refusals = layer_count(server.files), server.layers, _UNKNOWN, {}
    if asker:
        with closing(EngineProcess(local_worker_env(), asker)) as process:
            with suppress(MoetuneError):  # The start will show what is wrong.
                settings = process.call("settings", server.files, asked.words(with_step=True))
            refusals = _refusals(process, server.files, asked, backends, settings)
            count = count or (
                None if server.name else layers_that_fit(server.files, asked, process)
            )
    layers = (count, whole) if count and whole and count < whole else None
    write_configs(with_layers(server.files, layers[0]) if layers else server.files, folder)
    sizes, limits = _within_limits(sizes, settings, server.more)
    own = (with_local_draft(args, server.files, str(folder)) or args).keywords()
    arguments = limits | _graphs(sizes, settings, server.more) | own | dict(server.more)
    all_to_all = arguments.get("all2all_backend", "auto")
    all_to_all = settings.all_to_all if all_to_all == "auto" else all_to_all
    scope = Scope(
        layers=layers,
        replaced_all_to_all=all_to_all not in ("", DEFAULT_ALL_TO_ALL),
        left_out=tuple(left_out),
        no_drafts=(args.get(Role.DRAFT) or "").startswith(("ngram", "suffix")),
    )
    model = server.name if server.name and not layers else str(folder)
    return EnginePlan(model, arguments, sizes, scope, settings, refusals)


def _refusals(
    asker: EngineProcess,
    files: Mapping[str, Any],
    args: ServerArgs,
    backends: Collection[str],
    stock: EngineSettings,
) -> dict[str, str]:
    """A pinned backend can change the all-to-all backend, whose cost one GPU cannot show."""
    refusals = {}
    for backend in backends if args.is_expert_parallel else ():
        words = args.with_values({Role.MOE_BACKEND: backend}).words(with_step=True)
        try:
            pinned: EngineSettings = asker.call("settings", files, words)
        except MoetuneError as error:
            refusals[backend] = f"vLLM cannot tell its all-to-all backend with the flag: {error}"
            continue
        if pinned.all_to_all != stock.all_to_all:
            refusals[backend] = (
                "the flag would also change the all-to-all backend, "
                f"from {stock.all_to_all} to {pinned.all_to_all}"
            )
    return refusals


def _within_limits(
    sizes: Sizes, settings: EngineSettings, more: Mapping[str, Any]
) -> tuple[Sizes, dict[str, Any]]:
    """Return the sizes that the model takes, and the engine's limits that make room for them."""
    given, batch = more.get("max_model_len"), max(sizes.batches, default=1)
    longest = given if isinstance(given, int) and given > 0 else settings.max_length
    prompts = tuple(dict.fromkeys(min(tokens, longest - 1) for tokens in sizes.prompts))
    budget = max(_BUDGET, *prompts, 2 * batch * settings.tokens_per_sequence)
    steps = steps_to_start(batch, min(sizes.context, longest), budget) + 2 * (
        DECODE_STEPS + WARM_UP
    )
    answer = steps * settings.tokens_per_sequence
    context = max(min(sizes.context, longest - answer), 1)
    limits = {
        "max_num_seqs": batch,
        "max_num_batched_tokens": budget,
        "max_model_len": min(max(context + answer, *(n + 8 for n in prompts), 0), longest),
    }
    return Sizes(sizes.batches, prompts, context), limits


def _graphs(sizes: Sizes, settings: EngineSettings, more: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only those of the server's CUDA graphs that a step can need, as the rest take long."""
    if any(word in key for key in more for word in _OF_GRAPHS):
        return {}
    halves = {batch >> n for batch in sizes.batches for n in range(batch.bit_length())}
    tokens = {*(batch * settings.tokens_per_sequence for batch in halves), *sizes.prompts}
    padded = {min((n for n in settings.graph_sizes if n >= t), default=math.inf) for t in tokens}
    kept = sorted(padded - {math.inf})
    return {"cudagraph_capture_sizes": kept} if kept else {}
