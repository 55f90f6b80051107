"""Reads a recording: one shape's timings of many configs, taken earlier on a real GPU."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import ConfigDict, Field, PositiveInt, model_validator

from moetune._base.errors import MoetuneError
from moetune._base.files import read_json
from moetune._base.schema import Model, digest, explained
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.benchmark import Failure
from moetune._kernel.config import Config
from moetune._kernel.layer import Layer, Parallelism
from moetune._kernel.parameters import KEYS
from moetune._kernel.protocol import WorkerFactory, Workers
from moetune._kernel.setup import Environment, Routing
from moetune._planning.sharding import shard
from moetune._records.config_checks import check_launchable
from moetune._records.options import Options
from moetune._records.result import REPLAY_MARK, RESULT_FILE, DeviceName
from moetune._worker.replay import Recording

_Values = Annotated[list[PositiveInt], Field(min_length=len(KEYS), max_length=len(KEYS))]


class _Row(Model):
    model_config = ConfigDict(allow_inf_nan=False)

    config: _Values
    us: list[Annotated[float, Field(ge=0.01, le=1e9)]] | None = None
    failed: str | None = None


class _Versions(Model):
    model_config = ConfigDict(str_max_length=64)

    vllm: str
    triton: str
    torch: str


class _Recording(Model):
    device_name: DeviceName
    versions: _Versions
    shape: Layer
    tokens: Annotated[list[PositiveInt], Field(min_length=1, max_length=64)]
    keys: list[str]
    default: list[_Values]
    rows: Annotated[list[_Row], Field(max_length=50_000)]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if sorted(self.keys) != sorted(KEYS):
            raise ValueError(f"keys must be {', '.join(KEYS)}, in any order")
        if not len(self.default) == len(self.tokens) == len(set(self.tokens)):
            raise ValueError("there must be one default for each distinct token count")
        for index, row in enumerate(self.rows):
            if row.us is not None and len(row.us) != len(self.tokens):
                raise ValueError(f"rows.{index} must have one timing for each token count")
            check_launchable(self.config(row.config).settings())
        timed = [row.config for row in self.rows if row.us]
        if untimed := [values for values in self.default if values not in timed]:
            raise ValueError(f"the default {untimed[0]} has no timings")
        return self

    def config(self, values: list[int]) -> Config:
        return Config.from_settings(dict(zip(self.keys, values, strict=True)))


def read_recording(path: Path) -> Recording:
    with explained(f"{path} is not a recording:"):
        recording = _Recording.model_validate(read_json(path))
    return Recording(
        environment=Environment(
            device_name=recording.device_name,
            engine="vllm",
            engine_version=recording.versions.vllm,
            triton_version=recording.versions.triton,
            torch_version=recording.versions.torch,
            kernel_digest="",
            recording=digest(recording),
        ),
        shape=shard([recording.shape], [Parallelism()])[0],
        defaults=dict(zip(recording.tokens, map(recording.config, recording.default), strict=True)),
        rows={
            recording.config(row.config): (
                dict(zip(recording.tokens, row.us, strict=True))
                if row.us
                else Failure(str(row.failed))
            )
            for row in recording.rows
            if row.us or row.failed  # The others were never compiled.
        },
    )


def replay_workers(options: Options, *recordings: Recording) -> Workers:
    if options.expert_counts or options.routing is not Routing.BOTH:
        raise MoetuneError("A recording has its own routing, so a replay cannot be given one.")
    can_replay = Feature.REPLAY in ENGINES[options.engine].features
    more = options.lora, options.compare_backends, options.verify, options.decode_kernel
    if not can_replay or any(more):
        raise MoetuneError(
            "A recording is of vLLM's Triton experts: no SGLang, LoRA, backends, decode kernel "
            "or whole engine."
        )
    for recording in recordings:
        if unknown := [count for count in options.tokens or () if count not in recording.defaults]:
            known = ", ".join(map(str, recording.defaults))
            raise MoetuneError(
                f"The recording has no timings at {unknown[0]} tokens, only {known}."
            )
    return Workers(
        WorkerFactory("moetune._worker.replay", "ReplayTimer", recordings), None, needs_gpu=False
    )


def refuse_to_replace_measurement(recording: Recording, folder: Path) -> None:
    environment = recording.environment
    file = ENGINES[environment.engine].file_name(recording.shape, environment.device_name)
    for name, mark in ((file, REPLAY_MARK), (RESULT_FILE, '"replay": true')):
        path = folder / name
        if path.is_file() and mark.encode() not in path.read_bytes():
            raise MoetuneError(f"A replay may not replace {path}. Choose another folder.")
