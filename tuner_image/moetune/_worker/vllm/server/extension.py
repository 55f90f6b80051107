"""Methods that vLLM adds to each of its workers. Importing this installs the random weights."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from moetune._worker.vllm.backends.autotuner import autotuning_failure
from moetune._worker.vllm.server import layer_outputs, random_weights
from moetune._worker.vllm.server.gpu_clock import GpuClock

_clock, _while_timing = cache(GpuClock), ExitStack()

random_weights.install()


class Extension:
    def moetune_start_clock(self: Any) -> None:
        _while_timing.enter_context(_clock().running(self.model_runner))

    def moetune_stop_clock(self) -> list[float]:
        _while_timing.close()
        return _clock().read()

    def moetune_autotuning_failure(self) -> str | None:
        return autotuning_failure()

    def moetune_save_outputs(self: Any, path: str, sizes: Sequence[int]) -> None:
        with torch.inference_mode():
            outputs = layer_outputs.run_layers(self.vllm_config, sizes)
        if self.rank == 0:
            torch.save(outputs, path)

    def moetune_compare_outputs(self: Any, path: str, sizes: Sequence[int]) -> float | None:
        with torch.inference_mode():
            outputs = layer_outputs.run_layers(self.vllm_config, sizes)
        return layer_outputs.error(outputs, torch.load(path))
