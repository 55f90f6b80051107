"""Runs beside SGLang, and says which configs its own loader takes at each token count."""

import os
from collections.abc import Sequence
from unittest.mock import patch

from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as loader
from sglang.srt.runtime_context import get_context

from moetune._formats.sglang import FOLDER_VARIABLE
from moetune._kernel.config import Config
from moetune._kernel.shape import Shape
from moetune._worker.sglang.lookup import chosen_pair


class Choices:
    def __init__(self) -> None:
        get_context().override_server_args().install()  # the flags' defaults

    def at(self, shape: Shape, tokens: Sequence[int], folder: str) -> list[tuple[Config, ...]]:
        """Return each count's config with the folder, without it, and by the heuristic."""
        with patch.dict(os.environ, {FOLDER_VARIABLE: folder}):
            ours = self._now(shape, tokens)
        theirs = self._now(shape, tokens)
        with patch.object(loader, "get_moe_configs", return_value=None):
            heuristic = self._now(shape, tokens)
        return list(zip(ours, theirs, heuristic, strict=True))

    def _now(self, shape: Shape, tokens: Sequence[int]) -> list[Config]:
        loader.get_moe_configs.cache_clear()
        return [up.with_down(down) for up, down in (chosen_pair(shape, n) for n in tokens)]
