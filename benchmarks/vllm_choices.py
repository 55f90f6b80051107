"""Runs beside vLLM, and says which config its own loader takes at each token count."""

import os
from collections.abc import Sequence

from vllm.model_executor.layers.fused_moe import fused_moe

from moetune._formats.vllm import FOLDER_VARIABLE
from moetune._kernel.config import Config
from moetune._kernel.shape import Shape
from moetune._worker.vllm import lookup


class Choices:
    def at(self, shape: Shape, tokens: Sequence[int], folder: str) -> list[tuple[Config, ...]]:
        """Return each count's config with the folder, without it, and by the heuristic."""
        ours, our_downs = self._with(shape, tokens, folder)
        theirs, their_downs = self._with(shape, tokens, os.devnull)
        heuristic = map(lookup.heuristic(shape).at, tokens)
        for index, (down, their_down) in enumerate(zip(our_downs, their_downs, strict=True)):
            ours[index] = ours[index].with_down(None if down == their_down else down)
        return list(zip(ours, theirs, heuristic, strict=True))

    def _with(
        self, shape: Shape, tokens: Sequence[int], folder: str
    ) -> tuple[list[Config], list[Config | None]]:
        os.environ[FOLDER_VARIABLE] = folder
        fused_moe.get_moe_configs.cache_clear()
        downs = lookup.down_baseline(shape)
        mains = [lookup.chosen_config(shape, count) for count in tokens]
        return mains, [downs.at(count) if downs else None for count in tokens]
