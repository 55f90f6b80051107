"""Methods that vLLM adds to each of its workers. Importing this installs the random weights."""

from typing import Any

from vllm.model_executor.layers.logits_processor import LogitsProcessor

from moetune._worker.vllm.backends.autotuner import autotuning_failure
from moetune._worker.vllm.server import gpu_clock, random_weights

_ROWS, _COLUMNS = 16, 1024  # of each step's logits that are kept

_logits: list[float] = []

random_weights.install()


class Extension:
    def moetune_start_clock(self) -> None:
        gpu_clock.install(self)

    def moetune_read_clock(self) -> list[float]:
        return gpu_clock.read()

    def moetune_autotuning_failure(self) -> str | None:
        return autotuning_failure()

    def moetune_keep_logits(self: Any) -> None:
        """Keep a part of each further step's logits. That is slow, so it follows all timing."""

        def keep(layer: Any, inputs: Any, logits: Any) -> None:
            if logits is not None:
                _logits.extend(logits[:_ROWS, :_COLUMNS].float().flatten().tolist())

        for layer in self.get_model().modules():
            if isinstance(layer, LogitsProcessor):
                layer.register_forward_hook(keep)

    def moetune_read_logits(self) -> list[float]:
        logits = _logits.copy()
        _logits.clear()
        return logits

    def moetune_silence_experts(self: Any) -> None:
        random_weights.silence_experts(self.get_model())
