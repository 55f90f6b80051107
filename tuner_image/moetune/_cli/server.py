"""Turns a command's options, or a server's own arguments, into the shapes to tune."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moetune._base.errors import MoetuneError, UnsureError, printable
from moetune._formats.arguments import Role
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES, EngineName
from moetune._kernel.shape import Shape
from moetune._planning.command_line import split_command
from moetune._planning.drafts import draft_files
from moetune._planning.fields import family_of
from moetune._planning.layers import read_model
from moetune._planning.plan import Choices, estimate
from moetune._planning.server_args import ServerArgs
from moetune._planning.sharding import shard
from moetune._planning.source import describe
from moetune._records.server import ServerWork, pack

_ALSO_NEEDED = (Role.MOE_BACKEND, Role.LORA, Role.MAX_LORAS, Role.LORA_RANK, Role.REVISION)


@dataclass(frozen=True)
class Target:
    """What a command is to work on."""

    model: str
    args: ServerArgs
    shapes: list[Shape]  # by `plan`. They may be empty if the engine can be asked.
    doubts: tuple[str, ...] = ()
    server: ServerWork | None = None
    family: str = ""  # the model's type


def read_server_args(
    text: str, model: str | None, engine: str, replaced: Mapping[str, bool]
) -> ServerArgs:
    """Parse --server-args. `replaced` tells of each option that it replaces if it was given."""
    if clashes := [name for name, is_given in replaced.items() if is_given]:
        option = clashes[0].replace("_", "-")
        raise MoetuneError(f"--server-args takes the place of --{option}. Give one of them.")
    try:
        args = ServerArgs.of_command(split_command(text), engine)
    except ValueError as error:
        raise MoetuneError(f"--server-args is no command line: {error}.") from None
    if not args.is_complete:
        raise MoetuneError(
            "--server-args cannot read a --config file or a variable. Give the flags that it holds."
        )
    variables = (name for name, value in args.variables.items() if value is None)
    if unknown := [*args.unknown(), *args.unknown(*_ALSO_NEEDED), *variables]:
        raise MoetuneError(f"--server-args gives {unknown[0]} no value that moetune can use.")
    if not (model := model or args.model):
        raise MoetuneError("Name a model, as MODEL or at the start of --server-args.")
    return args.with_values({Role.MODEL: model})


def files_of_draft(args: ServerArgs) -> dict[str, Any]:
    """Return the configs of the server's draft model, if it has one and they can be read."""
    try:
        return draft_files(name, describe(name).files) if (name := args.draft_model) else {}
    except MoetuneError as error:
        print(printable(f"The draft model is left out. {error}"), file=sys.stderr)
        return {}


def from_options(model: str, engine: EngineName, choices: Choices, *, lora: bool) -> Target:
    shapes, doubts, family = estimate(model, engine, choices, lora=lora)
    given = {Role.DATA: choices.dp, Role.QUANTIZATION: choices.quantization}
    return Target(model, ServerArgs(engine).with_values(given), shapes, doubts, family=family)


def from_server_args(args: ServerArgs, *, lora: bool, will_ask: bool) -> Target:
    """Plan a server. With `will_ask`, what `plan` cannot tell is left to the engine."""
    model, engine, parallelism = str(args.model), EngineName(args.engine), args.parallelism()
    assert parallelism is not None
    if will_ask:
        args.check_reads_files()
        os.environ.update(args.known_variables)  # The engine's processes inherit them.
        will_ask = Feature.ASK in ENGINES[engine].features
    description = describe(model, args.get(Role.REVISION) or None)
    shapes: list[Shape] = []
    doubts: tuple[str, ...] = ()
    plan_error = ""
    try:
        layers, doubts = read_model(description, args.overrides(), model, args.layer_flags)
        shapes = shard(layers, [parallelism], engine, lora=lora)
    except UnsureError as error:
        if not will_ask:
            raise
        plan_error = str(error)
    server = ServerWork(
        flags=(args.for_tuner(),),
        packed_files=pack(description.files | (files_of_draft(args) if will_ask else {})),
        variables=args.known_variables,
        plan_error=plan_error,
        token_limit=args.token_limit,
    )
    return Target(model, args, shapes, doubts, server, family_of(description.config))
