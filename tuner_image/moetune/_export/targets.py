"""What each other tool's folder gets of a result."""

import json
from contextlib import closing
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from moetune._base.errors import MoetuneError
from moetune._export.sources import MODEL_FOLDER
from moetune._formats.engines import ENGINES, EngineName
from moetune._kernel.config import KEYS, MMA_ROWS, Config, Schedule, Settings
from moetune._kernel.setup import Environment
from moetune._records.result import Result, ShapeResult
from moetune._runner.process import START_SECONDS, EngineProcess
from moetune._runner.ray_runtime import local_host
from moetune._runner.workers import WORKERS

_KERNELS_FOLDER = "models--RedHatAI--moe/blobs/configs"
_KERNELS_NOTE = (
    "The format of RedHatAI/moe is unconfirmed, and its kernel is an older copy of vLLM's, "
    "which was not timed."
)
_LORA_NOTE = (
    "vLLM reads no LoRA files from its own folder, and without them derives its LoRA kernels' "
    "configs from a bf16 file. Serve adapters with VLLM_TUNED_CONFIG_FOLDER instead."
)
_LOW_NOTE = (
    f"Tiles lower than {MMA_ROWS} rows were replaced by vLLM's own choice, since its LoRA kernels "
    "would fail on them. VLLM_TUNED_CONFIG_FOLDER gives the whole gain."
)


class Target(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    KERNELS = "kernels"
    MODEL = "model"

    @property
    def engine(self) -> EngineName | None:
        """Whose results it takes. None is any."""
        if self is Target.MODEL:
            return None
        return EngineName.SGLANG if self is Target.SGLANG else EngineName.VLLM


@dataclass(frozen=True)
class Delivery:
    files: dict[str, str | None]  # by path in the folder. None is a file that must not be there.
    notes: list[str] = field(default_factory=list)


def locate(target: Target, given: Path | None) -> tuple[Path, Environment | None]:
    """The folder to write to, and the engine that it belongs to, where that is known."""
    if target is Target.MODEL:
        if given is None or not given.is_dir():
            raise MoetuneError("--to model needs the model's folder, as --dir.")
        return given / MODEL_FOLDER, None
    if target is Target.KERNELS:
        from huggingface_hub.constants import HF_HUB_CACHE

        return (given or Path(HF_HUB_CACHE)) / _KERNELS_FOLDER, None
    if given:
        return given, None
    recipe = WORKERS[target].probe
    assert recipe is not None
    with closing(EngineProcess(local_host(), recipe)) as process:
        package, installed = process.call("installation", patience=START_SECONDS)
    return package / ENGINES[target].package_folder, installed


def delivery(target: Target, result: Result, folder: Path) -> Delivery:
    stale: dict[str, str | None] = {
        str(path.relative_to(folder)): None for path in result.stale_files(folder)
    }
    if target is Target.MODEL:
        record = {f"result-{result.run}.json": result.model_dump_json(indent=1)}
        return Delivery(stale | result.files() | record)
    # Where nothing won, the engine is best left to its own choice, also in later versions.
    won = [part for part in result.shapes if part.won]
    if target is Target.KERNELS:
        files = {n: text for part in won for n, text in _for_kernels(part, result).items()}
        return Delivery(dict(files), [_KERNELS_NOTE])
    parts = list(map(_fit_for_lora, won)) if target is Target.VLLM else won
    files = {name: text for part in parts for name, text in result.files_of(part).items()}
    if target is Target.SGLANG:
        return Delivery((stale if won else {}) | files)
    # A `_down` file that is there is vLLM's own, with which ours was timed.
    has_lora = result.options.lora or any(part.shape.weight_bits == 16 for part in won)
    notes = [_LORA_NOTE] if has_lora else []
    return Delivery(dict(files), notes if parts == won else [*notes, _LOW_NOTE])


def _fit_for_lora(part: ShapeResult) -> ShapeResult:
    """The LoRA kernels take their height from a 16-bit file in vLLM's own folder."""
    if part.shape.weight_bits != 16:
        return part
    before = Schedule.nearest({row.tokens: Config.from_settings(row.before) for row in part.rows})
    theirs = {
        count: before.at(count).settings()
        for count, settings in part.configs.items()
        if settings["BLOCK_SIZE_M"] < MMA_ROWS
    }
    return part.model_copy(update={"configs": part.configs | theirs})


def _for_kernels(part: ShapeResult, result: Result) -> dict[str, str]:
    """As vLLM had it in early 2025: token counts and six keys alone, and each H200 by its name."""
    shape = part.shape
    if shape.group_size or shape.dtype == "int8_w8a8":
        raise MoetuneError(f"RedHatAI/moe has no file for {shape.dtype} like vLLM's.")
    device = result.environment.device_name.replace(" ", "_").replace("/", "_")
    name = f"E={shape.experts},N={shape.intermediate},device_name={device}"
    name += f",dtype={shape.dtype}" if shape.weight_bits == 8 else ""
    deepest = min(shape.block_shape or (1024,))
    table = {count: _early_form(c, deepest) for count, c in sorted(part.configs.items())}
    # vLLM dropped the space at about that time, so both spellings are written.
    spellings = (",block_shape=[{}, {}]", ",block_shape=[{},{}]")
    blocks = [each.format(*shape.block_shape) for each in spellings] if shape.block_shape else [""]
    return {f"{name}{block}.json": json.dumps(table, indent=2) + "\n" for block in blocks}


def _early_form(settings: Settings, deepest: int) -> Settings:
    """That kernel does not clamp K, and may run on any Triton."""
    return {key: settings[key] for key in KEYS} | {
        "BLOCK_SIZE_M": max(settings["BLOCK_SIZE_M"], MMA_ROWS),
        "BLOCK_SIZE_K": min(settings["BLOCK_SIZE_K"], deepest),
    }
