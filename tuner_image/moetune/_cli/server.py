"""Declares the options that describe a server, and turns them into the shapes to tune."""

import inspect
import os
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass, fields
from functools import cached_property, wraps
from typing import Annotated, Any

import typer

from moetune._base.errors import MoetuneError, UnsureError, printable
from moetune._formats.arguments import Role
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES, EngineName
from moetune._kernel.serving import Quantization, ServedDtype
from moetune._kernel.shape import Shape
from moetune._planning.command_line import split_command
from moetune._planning.drafts import draft_files
from moetune._planning.plan import Choices, Estimate, estimate, estimate_server
from moetune._planning.server_args import ServerArgs
from moetune._planning.source import describe
from moetune._records.server import ServerWork, pack

_ALSO_NEEDED = (Role.MOE_BACKEND, Role.LORA, Role.MAX_LORAS, Role.LORA_RANK, Role.REVISION)
_Command = Callable[..., None]


@dataclass(frozen=True)
class ServerOptions:
    model: Annotated[
        str | None, typer.Argument(help="A hub name, a model's folder or a config.json.")
    ] = None
    tp: Annotated[int, typer.Option(help="The server's tensor-parallel size.")] = 1
    dp: Annotated[int, typer.Option(help="The server's data-parallel size.")] = 1
    pcp: Annotated[int, typer.Option(help="The server's prefill-context-parallel size.")] = 1
    ep: Annotated[bool, typer.Option("--ep", help="The server uses expert parallelism.")] = False
    redundant_experts: Annotated[
        int, typer.Option(help="Experts that the server's load balancing adds.")
    ] = 0
    revision: Annotated[str | None, typer.Option(help="A hub model's branch, tag or commit.")] = (
        None
    )
    dtype: Annotated[
        ServedDtype, typer.Option(case_sensitive=False, help="The server's --dtype.")
    ] = ServedDtype.AUTO
    quantization: Annotated[
        Quantization,
        typer.Option(
            case_sensitive=False,
            metavar="<type>",
            help=f"The experts' type, if it is not the checkpoint's: {', '.join(Quantization)}.",
        ),
    ] = Quantization.AUTO
    engine: Annotated[
        EngineName, typer.Option(case_sensitive=False, help="The serving engine.")
    ] = EngineName.VLLM
    ep_size: Annotated[
        int | None, typer.Option(help="SGLang's --ep-size, if it is less than --tp.")
    ] = None
    fuse_shared_experts: Annotated[
        bool | None,
        typer.Option(
            help="Whether SGLang serves shared experts as routed ones. Default: its choice."
        ),
    ] = None
    moe_backend: Annotated[
        str, typer.Option(help="The server's --moe-backend, or SGLang's --moe-runner-backend.")
    ] = "auto"
    server_args: Annotated[
        str | None,
        typer.Option(help="The server's own arguments, in one string, in place of those options."),
    ] = None

    def given(self, *besides: str) -> list[str]:
        """Return the names of the options that are not at their defaults."""
        changed = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return [name for name in changed if name not in besides]

    @cached_property
    def args(self) -> ServerArgs:
        """The arguments of --server-args, or else those that the other options stand for."""
        if self.server_args is None:
            flags = {Role.TENSOR: self.tp, Role.DATA: self.dp, Role.EXPERT: self.ep}
            words = {Role.QUANTIZATION: self.quantization, Role.MOE_BACKEND: self.moe_backend}
            named = {role: word.lower() for role, word in words.items() if word != "auto"}
            args = ServerArgs(self.engine).with_values({**flags, **named})
        elif clashes := self.given("model", "engine", "server_args"):
            option = clashes[0].replace("_", "-")
            raise MoetuneError(f"--server-args takes the place of --{option}. Give one of them.")
        else:
            args = _parsed(self.server_args, self.engine)
        return args.with_values({Role.MODEL: self.model}) if self.model else args

    @property
    def name(self) -> str:
        """The model's name or path."""
        if not self.args.model:
            raise MoetuneError("Name a model, as MODEL or at the start of --server-args.")
        return self.args.model

    def estimate(self, *, lora: bool = False) -> Estimate:
        if self.server_args is None:
            choices = Choices(*(getattr(self, name) for name in Choices._fields))
            return estimate(self.name, self.engine, choices, lora=lora)
        description = describe(self.name, self.args.get(Role.REVISION) or None)
        return estimate_server(description, self.name, self.args, lora=lora)

    def work(self, *, lora: bool) -> tuple[list[Shape], ServerWork | None]:
        """Return the shapes to tune. What `plan` cannot tell of a server is left to its engine."""
        if self.server_args is None:
            return self.estimate(lora=lora).shapes, None
        args = self.args
        args.check_reads_files()
        os.environ.update(args.known_variables)  # The engine's processes inherit them.
        can_ask = Feature.ASK in ENGINES[args.engine].features
        description, plan_error = describe(self.name, args.get(Role.REVISION) or None), ""
        try:
            shapes = estimate_server(description, self.name, args, lora=lora).shapes
        except UnsureError as error:
            if not can_ask:
                raise
            shapes, plan_error = [], str(error)
        return shapes, ServerWork(
            flags=(args.for_tuner(),),
            packed_files=pack(description.files | (files_of_draft(args) if can_ask else {})),
            variables=args.known_variables,
            plan_error=plan_error,
            token_limit=args.token_limit,
        )


def with_server_options(*, without: Container[str] = ()) -> Callable[[_Command], _Command]:
    """Make options of the fields of a command's first parameter, since typer has no groups."""

    def decorate(command: _Command) -> _Command:
        @wraps(command)
        def run(**values: Any) -> None:
            server = ServerOptions(**{name: values.pop(name) for name in group})
            command(server, **values)

        every = inspect.signature(ServerOptions).parameters
        group = {name: each for name, each in every.items() if name not in without}
        _, *own = inspect.signature(command).parameters.values()
        flat = [each.replace(kind=each.KEYWORD_ONLY) for each in (*group.values(), *own)]
        vars(run)["__signature__"] = inspect.Signature(flat)
        return run

    return decorate


def _parsed(text: str, engine: str) -> ServerArgs:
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
    return args


def files_of_draft(args: ServerArgs) -> dict[str, Any]:
    """Return the configs of the server's draft model, if it has one and they can be read."""
    try:
        return draft_files(name, describe(name).files) if (name := args.draft_model) else {}
    except MoetuneError as error:
        print(printable(f"The draft model is left out. {error}"), file=sys.stderr)
        return {}
