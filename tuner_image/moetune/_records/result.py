"""The record of one tuning. It is stored, and the operator reads it as untrusted input."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, AwareDatetime, Field, ValidationError, model_validator

from moetune._base.errors import MoetuneError
from moetune._base.files import prepare_folder, read_json, write_text
from moetune._base.schema import Record, explain
from moetune._base.version import has_current_method
from moetune._formats import vllm_decode
from moetune._formats.engine import Engine, down_name
from moetune._formats.engines import ENGINES
from moetune._kernel.config import Config, ConfigByTokens, Settings
from moetune._kernel.parameters import KEYS
from moetune._kernel.setup import Backend, BaselineSource, Environment
from moetune._kernel.shape import Shape
from moetune._records.backend_comparison import Advice, BackendComparison, DefaultBackend, advise
from moetune._records.config_checks import Count, Launchable, LaunchableDown, Microseconds
from moetune._records.decode_result import DecodeResult
from moetune._records.lora_result import LoraResult
from moetune._records.options import DEFAULT_TOKENS, Options
from moetune._records.run_name import run_name
from moetune._records.server import Planning
from moetune._records.traffic import Traffic
from moetune._records.verification import MAX_VERIFICATIONS, Verification

RESULT_FILE = "result.json"
_CLOCK_SKEW = timedelta(days=1)
REPLAY_MARK = " (replay: not measured)"


def _check_device_name(name: str) -> str:
    if not re.fullmatch(r"[!-~][ -~]{0,99}", name) or ".." in name:
        raise ValueError(f"{name[:40]!r} is no device name")
    return name


DeviceName = Annotated[str, AfterValidator(_check_device_name)]


class Row(Record):
    """The outcome at one token count. Where nothing won, after is before."""

    tokens: Count
    before_us: Microseconds
    after_us: Microseconds
    floor_us: Annotated[float, Field(ge=0, le=1e9)] | None = None  # the roofline
    before: Launchable
    after: Launchable
    # The down projection's config, where it is no longer the engine's.
    down: LaunchableDown | None = None
    # The time of the user's candidate, where its config could run.
    candidate_us: Microseconds | None = None

    @property
    def won(self) -> bool:
        return self.after != self.before or self.down is not None

    @property
    def speedup(self) -> float:
        return self.before_us / self.after_us


class ShapeResult(Record):
    shape: Shape
    file: str
    fingerprint: str
    baseline: BaselineSource
    backend: Backend | None
    configs_tried: int
    # How many configs were dropped, by reason.
    dropped: dict[str, int]
    # Why the result may be worse than it could be. A result with warnings is not reused.
    warnings: Annotated[tuple[str, ...], Field(max_length=8)] = ()
    reused: bool = False
    rows: Annotated[tuple[Row, ...], Field(min_length=1)]
    # Whether the engine's heuristic won at token counts between those of the rows.
    won_between: bool = False
    # The file's content, by token count.
    configs: Annotated[dict[Count, Launchable], Field(min_length=1, max_length=1024)]
    # The `_down` file's content. It is empty where the engine reads none.
    down_configs: dict[Count, LaunchableDown] = Field(default_factory=dict, max_length=1024)
    lora: Annotated[tuple[LoraResult, ...], Field(max_length=16)] = ()
    standings: BackendComparison | None = None
    default: DefaultBackend | None = Field(default=None, exclude_if=lambda value: value is None)
    decode: DecodeResult | None = Field(default=None, exclude_if=lambda value: value is None)

    @property
    def is_read(self) -> bool:
        """Whether the server's own backend is Triton, which always reads the files."""
        return self.backend is None or bool(self.backend.reads_files)

    @property
    def schedule(self) -> ConfigByTokens:
        """The config that the engine takes from the files at each token count."""
        main, down = (
            ConfigByTokens.nearest({count: Config.from_settings(c) for count, c in table.items()})
            for table in (self.configs, self.down_configs)
        )
        return ConfigByTokens.of(
            (n, main.at(n).with_down(down.at(n) if self.down_configs else None))
            for n in sorted({*main.starts, *down.starts})
        )

    @property
    def tables(self) -> dict[str, dict[int, Settings]]:
        """The files' contents, by name. They were timed together, so neither may be used alone."""
        down = {down_name(self.file): self.down_configs} if self.down_configs else {}
        return {self.file: self.configs} | down

    @property
    def won(self) -> bool:
        return self.won_between or any(row.won for row in self.rows)

    def without_decode(self) -> "ShapeResult":
        return self.model_copy(update={"decode": None})

    def as_reused(self) -> "ShapeResult":
        """Mark it as reused, and drop the comparison, which a fingerprint does not cover."""
        return self.model_copy(update={"reused": True, "standings": None})


class Result(Record):
    """What one run found on one GPU type."""

    model_config = Record.model_config | {"str_max_length": 250}

    format_version: Literal[1] = 1
    tuner_version: str
    replay: bool
    created: AwareDatetime
    seconds: float
    environment: Environment
    options: Options
    configs_tried: int
    shapes: Annotated[tuple[ShapeResult, ...], Field(min_length=1)]
    planning: Planning | None = Field(default=None, exclude_if=lambda value: value is None)
    traffic: Traffic = Field(default=Traffic(), exclude_if=lambda value: value == Traffic())
    verifications: tuple[Verification, ...] = Field(
        default=(), max_length=MAX_VERIFICATIONS, exclude_if=lambda value: not value
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        device = _check_device_name(self.environment.device_name)
        if self.replay != (self.environment.recording is not None):
            raise ValueError("replay does not agree with the environment")
        if self.environment.engine != self.options.engine:
            raise ValueError("the environment is not of the options' engine")
        self.engine.subfolder(self.environment.triton_version)
        adapters = self.options.lora.adapters if self.options.lora else []
        for shape_result in self.shapes:
            self._check_configs(shape_result)
            if shape_result.file != self.engine.file_name(shape_result.shape, device):
                raise ValueError(f"{shape_result.file[:80]!r} is not the file's name for its shape")
            if [each.adapters for each in shape_result.lora] != adapters:
                raise ValueError("the LoRA results are not those that the options ask for")
            if shape_result.decode and not self.options.decode_kernel:
                raise ValueError("the options do not ask for the decode kernel")
        return self

    def _check_configs(self, shape_result: ShapeResult) -> None:
        if not shape_result.shape.group_size and any(
            len(c) < len(KEYS) for c in shape_result.configs.values()
        ):
            raise ValueError(f"a config of {shape_result.file[:80]!r} lacks a key")
        configs = [*shape_result.configs.values(), *shape_result.down_configs.values()]
        if foreign := set().union(*configs) - {*KEYS, *self.engine.extra_keys}:
            raise ValueError(f"{min(foreign)} is no key of {self.engine.title}'s kernel")
        if self.engine.takes_whole_configs and any(set(KEYS) - set(each) for each in configs):
            raise ValueError(f"a config of {shape_result.file[:80]!r} lacks a key")

    @property
    def engine(self) -> Engine:
        return ENGINES[self.options.engine]

    @property
    def won(self) -> bool:
        return self.has_decode or any(
            shape_result.won or any(each.won for each in shape_result.lora)
            for shape_result in self.shapes
        )

    @property
    def has_decode(self) -> bool:
        """Whether the decode kernel won anywhere."""
        return any(each.decode and each.decode.table for each in self.shapes)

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
        standings = [
            shape_result.standings for shape_result in self.shapes if shape_result.standings
        ]
        own = next((each.default.name for each in self.shapes if each.default), None)
        return advise(standings, self.traffic, own) if standings else None

    def under(self, traffic: Traffic) -> Self:
        """Return the result with other traffic. Its timings and files hold for any."""
        return self.model_copy(update={"traffic": traffic})

    def without_decode(self) -> Self:
        """Return the result for a server that lacks the plugin."""
        return self.model_copy(update={"shapes": tuple(s.without_decode() for s in self.shapes)})

    @classmethod
    def read(cls, path: Path | str) -> Self:
        """Read a result.json."""
        try:
            return cls.model_validate(read_json(Path(path)))
        except ValidationError as error:
            raise MoetuneError(f"{path} is not a result of moetune: {explain(error)}.") from None

    @property
    def run(self) -> str:
        """The run's name, which stays the same in every version of moetune."""
        return run_name(self.model_dump())

    @property
    def speedup(self) -> float:
        """The geometric mean over all shapes and token counts."""
        return mean_speedup(row for shape_result in self.shapes for row in shape_result.rows)

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(each for shape_result in self.shapes for each in shape_result.warnings)
        )

    @property
    def best_speedup(self) -> float:
        return max(row.speedup for shape_result in self.shapes for row in shape_result.rows)

    def files(self) -> dict[str, str]:
        """Return the engine's files, by their path in the folder that its variable names."""
        experts = {
            path: text
            for shape_result in self.shapes
            for path, text in self.files_of(shape_result).items()
        }
        decode = {name: text for each in self.shapes for name, text in self.decode_file(each)}
        return experts | self.lora_files() | decode

    def decode_file(self, shape_result: ShapeResult) -> list[tuple[str, str]]:
        """Return the name and text of the plugin's file, if the decode kernel won anywhere."""
        if not (table := shape_result.decode and shape_result.decode.table):
            return []
        where = shape_result.shape, self.environment.device_name
        return [(vllm_decode.file_name(*where), vllm_decode.file_text(*where, table))]

    def files_of(self, shape_result: ShapeResult) -> dict[str, str]:
        # The only key that vLLM ignores, and so the only place for the mark.
        version = self.environment.triton_version + (REPLAY_MARK if self.replay else "")
        return {
            self.path_of(name): self.engine.file_text(table, version)
            for name, table in shape_result.tables.items()
        }

    def lora_files(self) -> dict[str, str]:
        """Return the LoRA files, which are one set for all shapes."""
        tuned = [(p.shape, each.adapters, each.schedule) for p in self.shapes for each in p.lora]
        tokens = self.options.tokens or DEFAULT_TOKENS
        return self.engine.lora_files(tuned, tokens, self.environment.device_name)

    def path_of(self, name: str) -> str:
        return self.engine.subfolder(self.environment.triton_version) + name

    def stale_files(self, folder: Path) -> list[Path]:
        """Return another run's `_down` and decode files, which would be used with this run's."""
        downs = [down_name(each.file) for each in self.shapes if not each.down_configs]
        lost = (each.shape for each in self.shapes if not self.decode_file(each))
        names = downs + [vllm_decode.file_name(s, self.environment.device_name) for s in lost]
        own = folder / self.path_of("")
        # SGLang falls back to the folders of other Triton versions.
        places = sorted(own.parent.glob("*")) if own != folder else [own]
        return [place / name for place in places for name in names if (place / name).is_file()]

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


def mean_speedup(rows: Iterable[Row]) -> float:
    return geometric_mean(row.speedup for row in rows)


def backend_warning(backend: Backend | None, engine: Engine) -> str | None:
    """Return a warning unless the engine's backend always reads the file."""
    if backend is None or backend.reads_files:
        return None
    reads = "may not read the file" if backend.reads_files is None else "ignores the file"
    if backend.reads_up_to:
        reads = f"reads the file only up to {backend.reads_up_to} tokens"
    return f"{engine.title}'s MoE backend for this shape is {backend.name}, which {reads}."
