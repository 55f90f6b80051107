"""Decides which files of a result each other tool's folder gets."""

import json
from collections.abc import Mapping
from contextlib import closing
from enum import StrEnum
from pathlib import Path

from moetune._base.errors import MoetuneError
from moetune._export.sources import MODEL_FOLDER
from moetune._formats.engine import Engine, Feature
from moetune._formats.engines import ENGINES, engines_with
from moetune._kernel.config import Config, ConfigByTokens, Settings
from moetune._kernel.parameters import KEYS, MMA_ROWS
from moetune._kernel.setup import Environment
from moetune._records.result import Result
from moetune._records.shape_result import ShapeResult
from moetune._runner.process import EngineProcess
from moetune._runner.ray_runtime import local_worker_env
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
_PLUGIN_NOTE = (
    "The plugin's tables are left out, since it reads them only from "
    "VLLM_TUNED_CONFIG_FOLDER. Export --to model, and set that variable to the new folder."
)
_SMALL_TILE_NOTE = (
    f"Tiles lower than {MMA_ROWS} rows were replaced by vLLM's own choice, since its LoRA kernels "
    "would fail on them. VLLM_TUNED_CONFIG_FOLDER gives the whole gain."
)


class Target(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    KERNELS = "kernels"
    MODEL = "model"

    @property
    def engines(self) -> list[Engine]:
        """The engines whose results it takes."""
        if self is Target.MODEL:
            return list(ENGINES.values())
        return engines_with(Feature.KERNELS_EXPORT) if self is Target.KERNELS else [ENGINES[self]]


def locate(target: Target, given: Path | None) -> tuple[Path, Environment | None]:
    """Return the folder to write to, and the versions of the engine there, if they are known."""
    if target is Target.MODEL:
        if given is None:
            raise MoetuneError("--to model needs the model's folder, as --dir.")
        if not given.is_dir():
            raise MoetuneError(f"There is no model's folder {given}.")
        return given / MODEL_FOLDER, None
    if target is Target.KERNELS:
        from huggingface_hub.constants import HF_HUB_CACHE

        return (given or Path(HF_HUB_CACHE)) / _KERNELS_FOLDER, None
    if given:
        return given, None
    factory = WORKERS[target].probe
    assert factory is not None
    with closing(EngineProcess(local_worker_env(), factory)) as process:
        package, installed = process.call("installation")
    return package / ENGINES[target].package_folder, installed


def delivery(
    target: Target, result: Result, folder: Path
) -> tuple[Mapping[str, str | None], list[str]]:
    """Return the files by path in the folder, and notes. None is a file that must not be there."""
    stale = {str(path.relative_to(folder)): None for path in result.stale_files(folder)}
    if target is Target.MODEL:
        record = {f"result-{result.run}.json": result.model_dump_json(indent=1)}
        return stale | result.files() | record, []
    # Where nothing won, the engine is best left to its own choice, also in later versions.
    won = [part for part in result.shapes if part.won]
    notes = [_PLUGIN_NOTE] if result.plugin_files() else []
    if target is Target.KERNELS:
        files = {name: text for part in won for name, text in _for_kernels(part, result).items()}
        return files, [_KERNELS_NOTE, *notes]
    serves_lora = Feature.LORA in result.engine.features
    safe = list(map(_fit_for_lora, won)) if serves_lora else won
    files = {name: text for part in safe for name, text in result.files_of(part).items()}
    has_lora = result.options.lora or any(part.shape.weight_bits == 16 for part in won)
    notes += [_LORA_NOTE] if serves_lora and has_lora else []
    # Otherwise a `_down` file that is there is the engine's own, with which ours was timed.
    removed = stale if won and result.engine.independent_down else {}
    return removed | files, notes if safe == won else [*notes, _SMALL_TILE_NOTE]


def _fit_for_lora(part: ShapeResult) -> ShapeResult:
    """Replace small tiles in a 16-bit file, from which the LoRA kernels take their block_m."""
    if part.shape.weight_bits != 16:
        return part
    before = ConfigByTokens.nearest(
        {row.tokens: Config.from_settings(row.before) for row in part.rows}
    )
    baseline = {
        count: before.at(count).settings()
        for count, settings in part.configs.items()
        if settings["BLOCK_SIZE_M"] < MMA_ROWS
    }
    return part.model_copy(update={"configs": part.configs | baseline})


def _for_kernels(part: ShapeResult, result: Result) -> dict[str, str]:
    """Render files as vLLM read them in early 2025: six keys, and each H200 by its own name."""
    shape = part.shape
    if shape.group_size or shape.dtype == "int8_w8a8":
        raise MoetuneError(f"RedHatAI/moe has no file for {shape.dtype} like vLLM's.")
    device = result.environment.device_name.replace(" ", "_").replace("/", "_")
    name = f"E={shape.experts},N={shape.intermediate},device_name={device}"
    name += f",dtype={shape.dtype}" if shape.weight_bits == 8 else ""
    max_block_k = min(shape.block_shape or (1024,))
    table = {count: _early_form(c, max_block_k) for count, c in sorted(part.configs.items())}
    # vLLM dropped the space at about that time, so both spellings are written.
    spellings = (",block_shape=[{}, {}]", ",block_shape=[{},{}]")
    blocks = [each.format(*shape.block_shape) for each in spellings] if shape.block_shape else [""]
    return {f"{name}{block}.json": json.dumps(table, indent=2) + "\n" for block in blocks}


def _early_form(settings: Settings, max_block_k: int) -> Settings:
    """Limit a config for that kernel, which does not clamp K and may run on any Triton."""
    return {key: settings[key] for key in KEYS} | {
        "BLOCK_SIZE_M": max(settings["BLOCK_SIZE_M"], MMA_ROWS),
        "BLOCK_SIZE_K": min(settings["BLOCK_SIZE_K"], max_block_k),
    }
