"""The whole engine on random weights, driven one step at a time."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from moetune._base.errors import MoetuneError, summary
from moetune._kernel.engine_steps import DECODE_STEPS, WARM_UP, StepTimes, steps_to_start
from moetune._worker.vllm.server.extension import Extension

_PREFILLS = 8  # on each clock
_SIZES = ("tensor_parallel_size", "prefill_context_parallel_size", "data_parallel_size")


class Server:
    def __init__(self) -> None:
        self._for_life = ExitStack()
        self._random, self._requests = random.Random(), 0

    def start(self, model: str, arguments: Mapping[str, Any]) -> int:
        """Start a model, given by its name or folder. Return how many ranks were left out."""
        defaults = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "worker_extension_cls": f"{Extension.__module__}.{Extension.__name__}",
        }
        defaults |= (
            {"language_model_only": True} if hasattr(EngineArgs, "language_model_only") else {}
        )
        arguments, absent_ranks = self._on_these_gpus({**defaults, **arguments})
        try:
            self._llm = LLM(model, **arguments)
        except Exception as error:
            raise MoetuneError(f"vLLM did not start: {summary(error)}") from error
        self._engine = self._llm.llm_engine
        if failure := self._in_worker("autotuning_failure"):
            raise MoetuneError(f"FlashInfer would run below its best: {failure}.")
        return absent_ranks

    def decode(self, batch: int, context: int) -> StepTimes | None:
        """Time the decode steps of a batch. Return None if the engine cannot hold all of it."""
        budget = self._engine.vllm_config.scheduler_config.max_num_batched_tokens
        self._random.seed(batch)
        with self._running(batch, context, answer=None):
            if all(self._step() < batch for _ in range(steps_to_start(batch, context, budget))):
                return None
            answers = [self._step() for _ in range(WARM_UP)]
            wall = [_wall_ms(lambda: answers.append(self._step())) for _ in range(DECODE_STEPS)]
            gpu = self._gpu_ms(lambda: answers.extend(self._step() for _ in range(DECODE_STEPS)))
        # As the sequences grow, the KV cache may fill up, and the engine then sets some aside.
        is_whole = answers.count(batch) > 0.9 * len(answers)
        return {"wall": wall, "GPU": gpu} if is_whole else None

    def prefill(self, tokens: int) -> StepTimes:
        def timed(clock: Callable[[Callable[[], object]], float]) -> float:
            with self._running(1, tokens, answer=1):
                return clock(lambda: any(self._step() for _ in range(tokens + WARM_UP)))

        self._random.seed(tokens)
        wall = [timed(_wall_ms) for _ in range(WARM_UP + _PREFILLS)]
        gpu = [timed(lambda work: sum(self._gpu_ms(work))) for _ in range(_PREFILLS)]
        return {"wall": wall[WARM_UP:], "GPU": gpu}

    def save_outputs(self, path: str, sizes: Sequence[int]) -> None:
        self._in_worker("save_outputs", path, sizes)

    def compare_outputs(self, path: str, sizes: Sequence[int]) -> float | None:
        error: float | None = self._in_worker("compare_outputs", path, sizes)
        return error

    def _on_these_gpus(self, arguments: Mapping[str, Any]) -> tuple[Mapping[str, Any], int]:
        """Run only the first rank, unless one engine can drive all of them here."""
        ranks = math.prod(arguments.get(name, 1) for name in _SIZES)
        if arguments.get("data_parallel_size", 1) == 1 and ranks <= current_platform.device_count():
            return arguments, 0
        from moetune._worker.vllm.server import one_rank

        self._for_life.enter_context(one_rank.as_only_rank(ranks))
        return one_rank.arguments_for_one_rank(arguments), ranks - 1

    def _in_worker(self, method: str, *args: object) -> Any:
        return self._llm.collective_rpc(f"moetune_{method}", args=args)[0]

    def _gpu_ms(self, work: Callable[[], object]) -> list[float]:
        self._in_worker("start_clock")
        work()
        return list(self._in_worker("stop_clock"))

    @contextmanager
    def _running(self, count: int, prompt: int, answer: int | None) -> Iterator[None]:
        # Sampled, since greedy answers would all be one token, and go to the same few experts.
        params = SamplingParams(max_tokens=answer, ignore_eos=True, detokenize=False)
        vocabulary = range(self._engine.model_config.get_vocab_size() // 2)  # no special tokens
        names = [str(self._requests + index) for index in range(count)]
        self._requests += count
        for name in names:
            ids = self._random.choices(vocabulary, k=prompt)
            self._engine.add_request(name, {"prompt_token_ids": ids}, params)
        yield
        self._engine.abort_request(names)
        for _ in range(WARM_UP):  # Some steps were already queued.
            self._step()

    def _step(self) -> int:
        """Take one step, and return how many sequences got tokens.

        Only the engine's core runs, since a server prepares its answers in another process.
        """
        return sum(
            bool(each.new_token_ids) for each in self._engine.engine_core.get_output().outputs
        )


def _wall_ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)
