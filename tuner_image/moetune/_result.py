"""The record of one tuning. It is stored, and the operator reads it as untrusted input."""

import re
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    model_validator,
)

from moetune._bench import Backend, BaselineSource, Environment
from moetune._config import KEYS, Settings
from moetune._engines.vllm.files import DOWN_OFF, EXTRA_KEYS, down_name, file_name, file_text
from moetune._errors import MoetuneError
from moetune._files import prepare_folder, read_json, write_text
from moetune._options import Options
from moetune._schema import Record, digest, explain
from moetune._shape import Shape

RESULT_FILE = "result.json"
REPLAY_MARK = " (replay: not measured)"


def check_launchable(settings: Settings) -> Settings:
    # The kernel for grouped weights, which alone is given SPLIT_K, finds the other keys itself.
    return _check(settings, ("BLOCK_SIZE_M", "GROUP_SIZE_M") if "SPLIT_K" in settings else KEYS)


def _check_down(settings: Settings) -> Settings:
    return settings if settings == DOWN_OFF else _check(settings, KEYS)


def _check(settings: Settings, needed: Iterable[str]) -> Settings:
    if missing := [key for key in needed if key not in settings]:
        raise ValueError(f"{missing[0]} is missing")
    for key, value in settings.items():
        if key not in KEYS and key not in EXTRA_KEYS:
            raise ValueError(f"{key[:40]!r} is no key of the kernel")
        if not (1 if key in KEYS else 0) <= value <= 1024:
            raise ValueError(f"{key} is out of range")
        if key.startswith(("BLOCK_SIZE", "num_warps")) and value & (value - 1):
            raise ValueError(f"{key} is no power of two")
    return settings


def _check_device_name(name: str) -> str:
    if not re.fullmatch(r"[!-~][ -~]{0,99}", name) or ".." in name:
        raise ValueError(f"{name[:40]!r} is no device name")
    return name


DeviceName = Annotated[str, AfterValidator(_check_device_name)]
_Settings = Annotated[dict[str, StrictInt | StrictBool], AfterValidator(check_launchable)]
_DownSettings = Annotated[dict[str, StrictInt | StrictBool], AfterValidator(_check_down)]
_Count = Annotated[int, Field(ge=1, le=2**31)]
_Microseconds = Annotated[float, Field(ge=1e-3, le=1e9)]


class Row(Record):
    """The outcome at one token count. Where nothing won, after is before."""

    tokens: _Count
    before_us: _Microseconds
    after_us: _Microseconds
    floor_us: Annotated[float, Field(ge=0)] | None = None
    before: _Settings
    after: _Settings
    # The down projection's config, where it is no longer the engine's.
    down: _DownSettings | None = None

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
    # Why the result is less than it could be. One that has any is not reused.
    warnings: Annotated[tuple[str, ...], Field(max_length=8)] = ()
    reused: bool = False
    rows: Annotated[tuple[Row, ...], Field(min_length=1)]
    # The file's content, by token count.
    configs: Annotated[dict[_Count, _Settings], Field(min_length=1, max_length=1024)]
    # That of the `_down` file. Empty where the engine reads none.
    down_configs: dict[_Count, _DownSettings] = Field(default_factory=dict, max_length=1024)

    @property
    def tables(self) -> dict[str, dict[int, Settings]]:
        """By file name. They were timed together, so neither is to be used alone."""
        down = {down_name(self.file): self.down_configs} if self.down_configs else {}
        return {self.file: self.configs} | down

    @property
    def won(self) -> bool:
        return any(row.won for row in self.rows)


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

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        device = _check_device_name(self.environment.device_name)
        if self.replay != (self.environment.recording is not None):
            raise ValueError("replay does not agree with the environment")
        for part in self.shapes:
            if not part.shape.group_size and any(len(c) < len(KEYS) for c in part.configs.values()):
                raise ValueError(f"a config of {part.file[:80]!r} lacks a key")
            if part.file != file_name(part.shape, device):
                raise ValueError(f"{part.file[:80]!r} is not the file's name for its shape")
        return self

    @classmethod
    def read(cls, path: Path | str) -> Self:
        """From a result.json."""
        try:
            return cls.model_validate(read_json(Path(path)))
        except ValidationError as error:
            raise MoetuneError(f"{path} is not a result of moetune: {explain(error)}.") from None

    @property
    def run(self) -> str:
        """Names this run."""
        return digest(self.created, self.environment, self.files(), length=12)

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

    def files(self) -> dict[str, str]:
        """The engine's files, by name."""
        # The only key that vLLM ignores, and so the only place for the mark.
        version = self.environment.triton_version + (REPLAY_MARK if self.replay else "")
        tables = (each for part in self.shapes for each in part.tables.items())
        return {name: file_text(table, version) for name, table in tables}

    def write(self, folder: Path | str) -> None:
        """Write the engine's files and result.json."""
        prepare_folder(Path(folder))
        for part in self.shapes:  # vLLM would pair it with a file that it was never timed with.
            if not part.down_configs and (stale := Path(folder, down_name(part.file))).is_file():
                stale.replace(stale.with_suffix(".json.old"))
        for name, text in (self.files() | {RESULT_FILE: self.model_dump_json(indent=1)}).items():
            write_text(Path(folder, name), text)


def mean_speedup(rows: Iterable[Row]) -> float:
    return geometric_mean(row.speedup for row in rows)


def backend_warning(backend: Backend | None) -> str | None:
    """What to tell the user where the engine may not read the file."""
    if backend is None or backend.reads_files:
        return None
    reads = "may not read" if backend.reads_files is None else "ignores"
    cure = f" Start the server with {backend.flag} to use it." if backend.flag else ""
    return f"vLLM's MoE backend for this shape is {backend.name}, which {reads} the file.{cure}"
