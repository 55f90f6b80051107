"""The whole engine on random weights, driven one step at a time."""

import math
import random
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from moetune._base.errors import MoetuneError, summary
from moetune._worker.vllm.ask import write_configs
from moetune._worker.vllm.server.extension import Extension

_DECODE_STEPS, _PREFILLS, _WARM_UP, _PROMPT = 160, 24, 6, 8
_LOGIT_ROWS = 8  # the fewest that are compared for one kind of step
_SIZES = ("tensor_parallel_size", "prefill_context_parallel_size", "data_parallel_size")

StepTimes = dict[str, list[float]]  # milliseconds, by clock


class Server:
    def __init__(self) -> None:
        self._for_life = ExitStack()
        self._random, self._requests = random.Random(0), 0

    def start(
        self,
        model: str | Mapping[str, Any],
        arguments: Mapping[str, Any],
        batches: Sequence[int],
        prompts: Sequence[int],
    ) -> dict[str, Any]:
        """Start a model, given by its name or its configs. Return what was left out of it."""
        if not isinstance(model, str):
            files, model = model, self._for_life.enter_context(tempfile.TemporaryDirectory())
            write_configs(files, Path(model))
        sequences = max(batches, default=1)
        defaults = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "worker_extension_cls": f"{Extension.__module__}.{Extension.__name__}",
            "max_num_seqs": sequences,
            "max_model_len": max(*prompts, _PROMPT + _DECODE_STEPS, 0) + 8,
            # Each prompt, and each batch of short ones, is to take one step.
            "max_num_batched_tokens": max(*prompts, _PROMPT * sequences, 2048),
        }
        defaults |= (
            {"language_model_only": True} if hasattr(EngineArgs, "language_model_only") else {}
        )
        arguments, left_out = self._on_these_gpus({**defaults, **arguments})
        try:
            self._llm = LLM(model, **arguments)
        except Exception as error:
            raise MoetuneError(f"vLLM did not start: {summary(error)}") from error
        self._engine = self._llm.llm_engine
        if failure := self._in_worker("autotuning_failure"):
            raise MoetuneError(f"FlashInfer would run below its best: {failure}.")
        self._in_worker("start_clock")
        return left_out

    def decode(self, batch: int) -> StepTimes:
        """Time the decode steps of a batch, without the first and last, which are not full."""
        self._submit(batch, _PROMPT, _DECODE_STEPS)
        return {clock: ms[2 * _WARM_UP : -_WARM_UP] for clock, ms in self._drain().items()}

    def prefill(self, tokens: int) -> StepTimes:
        prompts = []
        for _ in range(_WARM_UP + _PREFILLS):
            self._submit(1, tokens, 1)
            prompts.append(self._drain())
        timed = prompts[_WARM_UP:]
        return {clock: [sum(each[clock]) for each in timed if each[clock]] for clock in timed[0]}

    def site_packages(self) -> str:
        return str(Path(str(metadata.distribution("vllm").locate_file(""))).absolute())

    def keep_logits(self) -> None:
        self._in_worker("keep_logits")

    def logits(self, phase: str, size: int) -> list[float]:
        """Return logits from steps of this many tokens, whose prompts are the same in every run."""
        self._random.seed(size)
        count, prompt = (size, 1) if phase == "decode" else (1, size)
        for _ in range(math.ceil(_LOGIT_ROWS / count)):
            self._submit(count, prompt, 1)
            self._drain()
        return list(self._in_worker("read_logits"))

    def silence_experts(self) -> None:
        self._in_worker("silence_experts")

    def _on_these_gpus(
        self, arguments: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], dict[str, Any]]:
        """Run only the first rank, unless one engine can drive all of them here."""
        ranks = math.prod(arguments.get(name, 1) for name in _SIZES)
        if arguments.get("data_parallel_size", 1) == 1 and ranks <= current_platform.device_count():
            return arguments, {}
        from moetune._worker.vllm.server import one_rank

        self._for_life.enter_context(one_rank.as_only_rank(ranks))
        is_replaced = arguments.get("all2all_backend", one_rank.ALL_TO_ALL) != one_rank.ALL_TO_ALL
        left_out = {"absent_ranks": ranks - 1, "replaced_all_to_all": is_replaced}
        return one_rank.arguments_for_one_rank(arguments), left_out

    def _in_worker(self, method: str) -> Any:
        return self._llm.collective_rpc(f"moetune_{method}")[0]

    def _submit(self, count: int, prompt: int, answer: int) -> None:
        # Sampled, since greedy answers would all be one token, and go to the same few experts.
        params = SamplingParams(max_tokens=answer, ignore_eos=True, detokenize=False)
        vocabulary = range(self._engine.model_config.get_vocab_size() // 2)  # no special tokens
        for _ in range(count):
            self._requests += 1
            ids = self._random.choices(vocabulary, k=prompt)
            self._engine.add_request(str(self._requests), {"prompt_token_ids": ids}, params)

    def _drain(self) -> StepTimes:
        times = []
        while self._engine.has_unfinished_requests():
            started = time.perf_counter()
            self._engine.step()
            times.append(1000 * (time.perf_counter() - started))
        return {"wall": times, "GPU": self._in_worker("read_clock")}
