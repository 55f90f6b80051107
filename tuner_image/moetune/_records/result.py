"""The record of one tuning. It is stored, and the operator reads it as untrusted input."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from glob import escape
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    Field,
    ModelWrapValidatorHandler,
    model_validator,
)

from moetune._base.files import prepare_folder, read_json, write_text
from moetune._base.schema import Record, explained, not_copied
from moetune._base.version import has_current_method
from moetune._formats.engine import Engine, down_name
from moetune._formats.engines import ENGINES
from moetune._kernel.candidate import TRITON
from moetune._kernel.parameters import KEYS
from moetune._kernel.setup import Backend, Environment
from moetune._plugin.table import is_table
from moetune._records.backend_comparison import Advice, advise
from moetune._records.migration import from_format_1, is_format_1
from moetune._records.options import DEFAULT_TOKENS, BackendName, Options
from moetune._records.run_name import run_name, setup_name
from moetune._records.server import Planning
from moetune._records.shape_result import MAX_TABLES, ShapeResult, mean_speedup
from moetune._records.table import Table
from moetune._records.traffic import Traffic
from moetune._records.verification import Verification

RESULT_FILE = "result.json"
_CLOCK_SKEW = timedelta(days=1)
REPLAY_MARK = " (replay: not measured)"


def _check_device_name(name: str) -> str:
    if not re.fullmatch(r"[!-~][ -~]{0,99}", name) or ".." in name:
        raise ValueError(f"{name[:40]!r} is no device name")
    return name


DeviceName = Annotated[str, AfterValidator(_check_device_name)]


class Setup(Record):
    """All that moetune would change in one server on one GPU type."""

    name: str  # a digest of its content, the plugin's source included
    backend: BackendName | None = None  # the --moe-backend that it adds
    kernels: tuple[str, ...] = ()  # With any, it needs the plugin.
    plugin: str = ""  # a digest of that plugin's source
    verifications: Annotated[tuple[Verification, ...], Field(max_length=8)] = ()  # of each layout

    @property
    def has_files(self) -> bool:
        """Whether it comes with the engine's own config files."""
        return self.backend in (None, TRITON)


class Result(Record):
    """What one run found on one GPU type."""

    model_config = Record.model_config | {"str_max_length": 250}

    format_version: Literal[2] = 2
    tuner_version: str
    replay: bool
    created: AwareDatetime
    seconds: float
    environment: Environment
    options: Options
    configs_tried: int
    shapes: Annotated[tuple[ShapeResult, ...], Field(min_length=1)]
    planning: Planning | None = None
    traffic: Traffic = Traffic()
    # The first has the files alone. Left out, they are made from the shapes' tables.
    setups: Annotated[tuple[Setup, ...], Field(max_length=MAX_TABLES)] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _of_any_format(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        with not_copied():
            data, verified = from_format_1(data) if is_format_1(data) else (data, {})
            result = handler(data)
        result._check()
        if not result.setups:
            setups = result._setups(lambda s: verified.get((s.backend, bool(s.kernels)), ()))
            vars(result)["setups"] = setups
        result._check_setups()
        return result

    def _check(self) -> None:
        device = _check_device_name(self.environment.device_name)
        if self.replay != (self.environment.recording is not None):
            raise ValueError("replay does not agree with the environment")
        if self.environment.engine != self.options.engine:
            raise ValueError("the environment is not of the options' engine")
        self.engine.subfolder(self.environment.triton_version)
        adapters = self.options.lora.adapters if self.options.lora else []
        for part in self.shapes:
            self._check_configs(part)
            if part.file != self.engine.file_name(part.shape, device):
                raise ValueError(f"{part.file[:80]!r} is not the file's name for its shape")
            if [each.adapters for each in part.lora] != adapters:
                raise ValueError("the LoRA results are not those that the options ask for")
        try:
            self.plugin_files()
        except TypeError:
            raise ValueError("a table of the plugin has no layer that it knows") from None

    def _check_setups(self) -> None:
        if self.setups[0].backend or self.setups[0].kernels:
            raise ValueError("the first set-up does not have the files alone")
        for each in self.setups:
            own = self._setup(each.backend, plugin=bool(each.kernels))
            if own != each.model_copy(update={"verifications": ()}):
                raise ValueError(f"the set-up {each.name[:12]!r} does not match its content")

    def _setup(self, backend: str | None, *, plugin: bool) -> Setup | None:
        """Return the set-up with this flag, if every shape has a table for it."""
        tables = [t for part in self.shapes if (t := part.table(backend, plugin=plugin))]
        if len(tables) < len(self.shapes):
            return None
        kernels = tuple(dict.fromkeys(name for each in tables for name in each.kernels))
        source = "+".join(dict.fromkeys(each.plugin.source for each in tables if each.plugin))
        name = setup_name(self.environment, backend, self.shapes, tables)
        return Setup(name=name, backend=backend, kernels=kernels, plugin=source)

    def _setups(self, verified: Callable[[Setup], Sequence[Verification]]) -> tuple[Setup, ...]:
        kinds = ((t.backend, bool(t.kernels)) for part in self.shapes for t in part.tables)
        found = (self._setup(b, plugin=p) for b, p in dict.fromkeys([(None, False), *kinds]))
        return tuple(
            each.model_copy(update={"verifications": tuple(verified(each))})
            for each in found
            if each
        )

    def with_shapes(self, shapes: Iterable[ShapeResult]) -> Self:
        """Return the result for these shapes. A set-up that stays the same stays verified."""
        new = self.model_copy(update={"shapes": tuple(shapes)})
        return new.with_verifications({each.name: each.verifications for each in self.setups})

    def with_verifications(self, by_setup: Mapping[str, Sequence[Verification]]) -> Self:
        return self.model_copy(update={"setups": self._setups(lambda s: by_setup.get(s.name, ()))})

    def is_read_with(self, setup: Setup) -> bool:
        """Return whether a server with this set-up is known to read a tuned config file."""
        won = [part for part in self.shapes if part.won]
        return setup.has_files and any(setup.backend or part.reads_any for part in won)

    def tables_of(self, setup: Setup) -> list[Table]:
        """Return a set-up's table for each shape."""
        tables = (part.table(setup.backend, plugin=bool(setup.kernels)) for part in self.shapes)
        return [each for each in tables if each]

    def _check_configs(self, part: ShapeResult) -> None:
        if not part.shape.group_size and any(len(c) < len(KEYS) for c in part.configs.values()):
            raise ValueError(f"a config of {part.file[:80]!r} lacks a key")
        configs = [*part.configs.values(), *part.down_configs.values()]
        if foreign := set().union(*configs) - {*KEYS, *self.engine.extra_keys}:
            raise ValueError(f"{min(foreign)} is no key of {self.engine.title}'s kernel")
        if self.engine.takes_whole_configs and any(set(KEYS) - set(each) for each in configs):
            raise ValueError(f"a config of {part.file[:80]!r} lacks a key")

    @property
    def engine(self) -> Engine:
        return ENGINES[self.options.engine]

    @property
    def won(self) -> bool:
        """Whether a config or a kernel of the plugin has won anywhere."""
        return any(each.kernels for each in self.setups) or any(
            part.won or any(each.won for each in part.lora) for part in self.shapes
        )

    @property
    def is_from_engine(self) -> bool:
        """Whether the engine itself named the shapes, and not `plan`."""
        return self.planning is not None and self.planning.source == "engine"

    @property
    def is_postdated(self) -> bool:
        """Whether it is dated in the future, and so would always seem the newest."""
        return self.created > datetime.now(UTC) + _CLOCK_SKEW

    @property
    def is_reusable(self) -> bool:
        """Whether it may stand in for a new tuning, as far as its date and method go."""
        return not self.is_postdated and has_current_method(self.tuner_version)

    @property
    def advice(self) -> Advice | None:
        """The recommended backend, if the backends were compared."""
        standings = [part.standings for part in self.shapes if part.standings]
        own = next((each.default.name for each in self.shapes if each.default), None)
        return advise(standings, self.traffic, own) if standings else None

    def under(self, traffic: Traffic) -> Self:
        """Return the result with other traffic. Its timings and files hold for any."""
        return self.model_copy(update={"traffic": traffic})

    @classmethod
    def read(cls, path: Path | str) -> Self:
        """Read a result.json."""
        with explained(f"{path} is not a result of moetune:"):
            return cls.model_validate(read_json(Path(path)))

    @property
    def run(self) -> str:
        """The run's name, which stays the same in every version of moetune."""
        return run_name(self.model_dump())

    @property
    def speedup(self) -> float:
        """The geometric mean over all shapes and token counts."""
        return mean_speedup(row for part in self.shapes for row in part.rows)

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each for part in self.shapes for each in part.warnings))

    @property
    def best_speedup(self) -> float:
        return max(row.speedup for part in self.shapes for row in part.rows)

    def files(self, setup: Setup | None = None) -> dict[str, str]:
        """Return the files of all set-ups or of one, by their path in the engine's folder."""
        if setup and not setup.has_files:
            return {}
        parts = (each for each in self.shapes if each.won or not setup)
        experts = {path: text for each in parts for path, text in self.files_of(each).items()}
        return experts | self.lora_files() | self.plugin_files(setup)

    def plugin_files(self, setup: Setup | None = None) -> dict[str, str]:
        tables = self.tables_of(setup) if setup else [t for s in self.shapes for t in s.tables]
        files = (each.plugin.file(self.environment) for each in tables if each.plugin)
        return {name: text for each in files for name, text in each.items()}

    def files_of(self, part: ShapeResult) -> dict[str, str]:
        # The only key that vLLM ignores, and so the only place for the mark.
        version = self.environment.triton_version + (REPLAY_MARK if self.replay else "")
        return {
            self.path_of(name): self.engine.file_text(table, version)
            for name, table in part.config_files.items()
        }

    def lora_files(self) -> dict[str, str]:
        """Return the LoRA files, which are one set for all shapes."""
        tuned = [(p.shape, each.adapters, each.schedule) for p in self.shapes for each in p.lora]
        tokens = self.options.tokens or DEFAULT_TOKENS
        return self.engine.lora_files(tuned, tokens, self.environment.device_name)

    def path_of(self, name: str) -> str:
        return self.engine.subfolder(self.environment.triton_version) + name

    def stale_files(self, folder: Path) -> list[Path]:
        """Return another run's `_down` and plugin files, which would be used with this run's."""
        names = [down_name(each.file) for each in self.shapes if not each.down_configs]
        ours = self.plugin_files()
        names += [name for name in self._plugin_names(folder) if name not in ours]
        own = folder / self.path_of("")
        # SGLang falls back to the folders of other Triton versions.
        places = sorted(own.parent.glob("*")) if own != folder else [own]
        return [place / name for place in places for name in names if (place / name).is_file()]

    def _plugin_names(self, folder: Path) -> list[str]:
        """Return the names of a folder's tables for this GPU and these layers."""
        device = re.sub(r"[\s/]+", "_", self.environment.device_name)
        # A backend may have padded the width.
        widths = (
            (s.shape.experts, s.shape.intermediate + n) for s in self.shapes for n in range(128)
        )
        layers = {f"E={experts},N={width}" for experts, width in widths}
        names = (path.name for path in sorted(folder.glob(f"*,device_name={escape(device)}.json")))
        return [n for n in names if is_table(n) and ",".join(n.split(",")[1:3]) in layers]

    def write(self, folder: Path | str) -> None:
        """Write the engine's files and result.json."""
        prepare_folder(Path(folder, self.path_of("")))
        for stale in self.stale_files(Path(folder)):
            stale.replace(stale.with_suffix(".json.old"))
        for name, text in (self.files() | {RESULT_FILE: self.model_dump_json(indent=1)}).items():
            write_text(Path(folder, name), text)


def result_path(path: Path) -> Path:
    """Return the path of a result that is named by its file, or by the folder that holds it."""
    return path / RESULT_FILE if path.is_dir() else path


def newest_first(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda each: (not each.is_postdated, each.created), reverse=True)


def untested_version(result: Result) -> str | None:
    """Return a note if moetune has not been tested with the result's version of the engine."""
    engine, version = result.engine, result.environment.engine_version
    if result.replay or engine.is_tested(version):
        return None
    return (
        f"moetune has not been tested with {engine.title} {version}, "
        f"only with {', '.join(engine.tested_versions)}."
    )


def backend_warning(backend: Backend | None, engine: Engine) -> str | None:
    """Return a warning unless the engine's backend always reads the file."""
    if backend is None or backend.reads_files:
        return None
    reads = "may not read the file" if backend.reads_files is None else "ignores the file"
    if backend.reads_up_to:
        reads = f"reads the file only up to {backend.reads_up_to} tokens"
    return f"{engine.title}'s MoE backend for this shape is {backend.name}, which {reads}."
