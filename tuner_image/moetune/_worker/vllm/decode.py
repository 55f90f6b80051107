"""Launches the plugin's decode kernel for its configs, and vLLM's experts for all others."""

from importlib import metadata

import torch

from moetune._base.errors import MoetuneError
from moetune._kernel.config import Config
from moetune._kernel.decode_config import DecodeConfig, layer_of
from moetune._kernel.shape import Shape
from moetune._worker.gpu.workload import Batch, Workload
from moetune._worker.vllm import plugin
from moetune._worker.vllm.experts import VllmExperts
from moetune._worker.vllm.plugin.decode_files import Tile, checked


class DecodeOrExperts:
    def __init__(self, shape: Shape, workload: Workload, stock: VllmExperts) -> None:
        """Raise a `MoetuneError` with the reason if a server's plugin would not take the layer."""
        if not plugin.knows(version := metadata.version("vllm"), plugin.DECODE_VERSIONS):
            raise MoetuneError(f"it does not know vLLM {version}")
        from moetune._worker.vllm.plugin.decode import recognise

        calls = (stock.arguments(workload.uneven, copy) for copy in range(len(workload.copies)))
        found = [each for call in calls if (each := recognise(stock.kernel, call))]
        if not found or found[0][0]._asdict() != layer_of(shape):
            raise MoetuneError("it does not take the layer as vLLM holds it")
        self._stock, self._workload = stock, workload
        self._layer, self._copies = found[0][0], [experts for _, experts in found]

    def __call__(self, config: Config, batch: Batch, copy: int = 0) -> torch.Tensor:
        if (decode := DecodeConfig.unpack(config)) is None:
            return self._stock(config, batch, copy)
        tiles = checked(self._layer, Tile(*decode.up), Tile(*decode.down))
        return self._copies[copy](batch.inputs, batch.expert_ids, batch.expert_weights, tiles)

    def poison(self, tokens: int) -> None:
        self._stock.poison(tokens)
        # The kernel's two buffers come from torch's cache, which hands these very ones out next.
        layer, like = self._layer, self._workload.uneven.inputs
        sizes = (tokens * layer.top_k, layer.intermediate), (tokens, layer.hidden)
        for buffer in [like.new_empty(size) for size in sizes]:
            buffer.fill_(torch.nan)
