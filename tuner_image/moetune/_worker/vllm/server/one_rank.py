"""Runs the first rank of a server by itself. The other ranks are taken to have its tensors."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.platforms import current_platform

from moetune._kernel.engine_steps import DEFAULT_ALL_TO_ALL
from moetune._worker.vllm.fake_groups import fake_groups


def arguments_for_one_rank(arguments: Mapping[str, Any]) -> dict[str, Any]:
    compilation = arguments.get("compilation_config") or {}
    compilation = dict(compilation) if isinstance(compilation, Mapping) else {"mode": compilation}
    # This pass is on by default, and would put communication inside a kernel.
    passes = compilation.get("pass_config", {}) | {"fuse_allreduce_rms": False}
    return {
        **arguments,
        "distributed_executor_backend": "external_launcher",  # Each rank is a process of its own.
        "disable_custom_all_reduce": True,
        "all2all_backend": DEFAULT_ALL_TO_ALL,
        "compilation_config": compilation | {"pass_config": passes},
    }


@contextmanager
def as_only_rank(ranks: int) -> Iterator[None]:
    communicator = classmethod(lambda cls: f"{__name__}.{LocalCommunicator.__name__}")
    embed = VocabParallelEmbedding.forward

    def embed_here(layer: Any, ids: torch.Tensor) -> Any:
        # Tokens of other ranks' vocabularies would all be zeros, and so reach the same experts.
        return embed(layer, ids % layer.shard_indices.org_vocab_end_index)

    variables = {"RANK": "0", "LOCAL_RANK": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    with ExitStack() as stack:
        for each in (
            patch.dict(os.environ, variables),
            patch.object(type(current_platform), "get_device_communicator_cls", communicator),
            patch.object(torch.distributed, "all_reduce", _all_reduce),
            # Newer vLLM sums by sending and receiving, and a fake group leaves its buffers unset.
            patch.object(parallel_state, "cpu_all_reduce_", _all_reduce, create=True),
            patch.object(VocabParallelEmbedding, "forward", embed_here),
        ):
            stack.enter_context(each)
        stack.enter_context(fake_groups(ranks, communicators=True))
        yield


def _all_reduce(tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    """Data-parallel ranks tell each other their batches in a table, with a column for each."""
    if tensor.dim() == 2 and tensor.dtype == torch.int32:
        tensor.copy_(tensor[:, :1].clone())
    return tensor


class LocalCommunicator(CudaCommunicator):  # type: ignore[misc]
    """Gives each collective's result its right size, from this rank's input alone."""

    def __init__(self, *args: Any, **options: Any) -> None:
        DeviceCommunicatorBase.__init__(self, *args, **options)
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)
            config = get_current_vllm_config()
            redundant = config.parallel_config.eplb_config.num_redundant_experts
            self._experts: int = config.model_config.get_num_experts() + redundant

    def __getattr__(self, name: str) -> Any:
        """Report each of the real class's optional transports as absent."""
        if not (name.endswith("_comm") or name.startswith("use_")):
            raise AttributeError(name)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return input_.clone()

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return torch.cat([input_] * self.world_size, dim)

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: Any = None) -> Any:
        if isinstance(input_, torch.Tensor):
            return self.all_gather(input_, dim)
        return [self.all_gather(each, dim) for each in input_]

    def reduce_scatter(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return input_.chunk(self.world_size, dim)[0].clone()

    def reduce_scatterv(self, input_: torch.Tensor, dim: int = -1, sizes: Any = None) -> Any:
        return self.reduce_scatter(input_, dim)

    def reduce_scatterv_into_output(
        self, input_: torch.Tensor, output: torch.Tensor, dim: int = -1, sizes: Any = None
    ) -> torch.Tensor:
        return output.copy_(input_.chunk(self.world_size, dim)[0])

    def get_symmetric_memory_buffer(self, *args: Any) -> None:
        return None

    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> torch.Tensor:
        return tensor

    def dispatch(self, *args: Any, **options: Any) -> Any:
        """Send the other ranks' tokens to other experts than ours, as different tokens would go."""
        inputs, weights, ids, *more = super().dispatch(*args, **options)
        copies = len(ids) // len(args[0] if args else options["hidden_states"])
        table, rows = _shifted_experts(self._experts, copies, ids.dtype, ids.device)
        return inputs, weights, table[rows, ids.view(copies, -1)].view_as(ids), *more


@cache
def _shifted_experts(experts: int, ranks: int, dtype: Any, device: Any) -> tuple[Any, Any]:
    """Return each expert's stand-in by rank, and the ranks. Padding has the id -1, and keeps it."""
    rows = torch.arange(ranks, device=device)[:, None]
    table = (torch.arange(experts + 1, device=device) + rows * (experts // ranks)) % experts
    table[:, -1] = -1
    return table.to(dtype), rows
