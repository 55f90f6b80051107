"""Has vLLM build one rank of a server on the meta device, with no weights and no other process."""

import copy
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

from moetune._base.errors import MoetuneError
from moetune._kernel.served_layer import ServedLayer
from moetune._worker.vllm.fake_groups import fake_groups
from moetune._worker.vllm.served_layers import BuiltLayer, served_layers

_MANY_GPUS = 1024


class Asker:
    def layers(self, files: Mapping[str, Any], flags: Sequence[str]) -> list[ServedLayer]:
        """Return the MoE layers of a server with these flags. `files` are the model's configs."""
        with _built(files, flags) as (_, built):
            return served_layers(list(built))

    def memory(self, files: Mapping[str, Any], flags: Sequence[str]) -> tuple[int, int]:
        """Return the bytes of one rank's weights, and those of the GPU."""
        with _built(files, flags) as (models, _):
            weights = sum(each.nbytes for model in models for each in model.parameters())
        return weights, current_platform.get_device_total_memory(0)


@contextmanager
def _built(
    files: Mapping[str, Any], flags: Sequence[str]
) -> Iterator[tuple[list[Any], list[BuiltLayer]]]:
    """Yield one rank's model and any draft model, with their MoE layers."""
    with tempfile.TemporaryDirectory() as folder:
        write_configs(files, Path(folder))
        config = _engine_config(folder, flags)
        with _as_first_rank(config), _recording_layers() as built:
            models = [initialize_model(config)]
            if draft := config.speculative_config:
                overridden = getattr(draft, "apply_draft_overrides", lambda same: same)(config)
                models.append(initialize_model(overridden, model_config=draft.draft_model_config))
            yield models, built


def write_configs(files: Mapping[str, Any], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_text(json.dumps(_without_code(content)))


def _without_code(config: Any) -> Any:
    """Return a config without its references to the model's own code, which is never run."""
    if not isinstance(config, dict):
        return config
    return {key: _without_code(value) for key, value in config.items() if key != "auto_map"}


def _engine_config(folder: str, flags: Sequence[str]) -> Any:
    ours = ["--model", folder, "--skip-tokenizer-init", "--enforce-eager"]
    ours += ["--language-model-only"] * hasattr(EngineArgs, "language_model_only")
    # Not parse_known_args, which drops some spellings of a flag without a word.
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args([*ours, *flags])
    many = classmethod(lambda cls: _MANY_GPUS)
    with (
        patch.object(type(current_platform), "device_count", many, create=True),
        # vLLM would import itself again in another process, only to keep CUDA out of this one.
        patch.object(registry, "_run_in_subprocess", lambda function: function()),
    ):
        try:
            return EngineArgs.from_cli_args(parsed).create_engine_config()
        except ValueError as error:  # pydantic's first line only counts the errors.
            lines = str(error).strip().splitlines() or [type(error).__name__]
            cause = next((line for line in lines if "Value error, " in line), lines[0])
            raise MoetuneError(cause.rpartition("Value error, ")[2][:200]) from None


@contextmanager
def _as_first_rank(config: Any) -> Iterator[None]:
    """Make process groups that have the server's sizes, and never communicate."""
    parallel = config.parallel_config
    with ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(fake_groups(parallel.world_size_across_dp, communicators=False))
        parallel_state.initialize_model_parallel(
            parallel.tensor_parallel_size, 1, parallel.prefill_context_parallel_size
        )
        stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
        # Older versions log the experts' numbers, which a tensor on the meta device does not have.
        no_map = patch.object(ExpertMapManager, "get_compressed_map_string", str, create=True)
        stack.enter_context(no_map)
        stack.enter_context(torch.device("meta"))
        yield


@contextmanager
def _recording_layers() -> Iterator[list[BuiltLayer]]:
    """Yield a list that gets each MoE layer as it is built, with the arguments that built it."""
    built: list[BuiltLayer] = []
    construct = RoutedExperts.__init__

    def record(layer: Any, name: str, dtype: Any, moe_config: Any, *args: Any, **more: Any) -> None:
        unpadded = copy.copy(moe_config)  # The layer pads the sizes in place, for its backend.
        construct(layer, name, dtype, moe_config, *args, **more)
        built.append(BuiltLayer(layer, unpadded, (name, dtype), args, more))

    with patch.object(RoutedExperts, "__init__", record):
        yield built
