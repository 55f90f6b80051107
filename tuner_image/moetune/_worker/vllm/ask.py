"""Has vLLM build one rank of a server on the meta device, with no weights and no other process."""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import set_current_vllm_config
from vllm.config.utils import replace
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

from moetune._base.errors import MoetuneError
from moetune._kernel.engine_steps import EngineSettings
from moetune._kernel.model_files import write_configs
from moetune._kernel.setup import ServedLayer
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

    def settings(self, files: Mapping[str, Any], flags: Sequence[str]) -> EngineSettings:
        with _configured(files, flags) as config:
            draft, package = config.speculative_config, metadata.distribution("vllm")
            return EngineSettings(
                all_to_all=config.parallel_config.all2all_backend,
                graph_sizes=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
                max_length=config.model_config.max_model_len,
                tokens_per_sequence=1 + (draft.num_speculative_tokens if draft else 0),
                site_packages=str(Path(str(package.locate_file(""))).absolute()),
            )


@contextmanager
def _built(
    files: Mapping[str, Any], flags: Sequence[str]
) -> Iterator[tuple[list[Any], list[BuiltLayer]]]:
    """Yield one rank's model and any draft model, with their MoE layers."""
    with (
        _configured(files, [*flags, "--enforce-eager"]) as config,
        _as_first_rank(config),
        _recording_layers() as built,
    ):
        models = [initialize_model(config)]
        if (draft := config.speculative_config) and _has_experts(draft, config):
            models.append(_build_draft(draft, config))
        yield models, built


def _build_draft(draft: Any, config: Any) -> Any:
    config = getattr(draft, "apply_draft_overrides", lambda same: same)(config)
    model = draft.draft_model_config
    if draft.method != "draft_model":
        return initialize_model(config, model_config=model)
    # A whole second model has a config of its own, and other names for its layers.
    own = {"model_config": model, "parallel_config": draft.draft_parallel_config}
    return initialize_model(replace(config, quant_config=None, **own), prefix="draft_model")


def _has_experts(draft: Any, config: Any) -> bool:
    """A method without a model, such as n-grams, names the server's own as its draft."""
    model = draft.draft_model_config
    return model is not None and model is not config.model_config and bool(model.is_moe)


@contextmanager
def _configured(files: Mapping[str, Any], flags: Sequence[str]) -> Iterator[Any]:
    """Yield the engine's config. The flags name a draft model relative to the model's folder."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_configs(files, Path(folder))
        yield _engine_config(folder, flags)


def _engine_config(folder: str, flags: Sequence[str]) -> Any:
    ours = ["--model", folder, "--skip-tokenizer-init"]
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
            args = EngineArgs.from_cli_args(parsed)
            return args.create_engine_config(UsageContext.OPENAI_API_SERVER)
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
