"""The whole engine on random weights, driven one step at a time."""

import random
import time
from collections.abc import Mapping, Sequence
from typing import Any

from vllm import LLM, SamplingParams

from moetune._base.errors import MoetuneError, summary
from moetune._worker.vllm.server import gpu_clock

_DECODE_STEPS, _PREFILLS, _WARM_UP, _PROMPT = 160, 24, 6, 8
StepTimes = dict[str, list[float]]  # milliseconds, by clock


class Server:
    def start(
        self,
        model: str,
        arguments: Mapping[str, Any],
        batches: Sequence[int],
        prompts: Sequence[int],
    ) -> None:
        sequences = max(batches, default=1)
        defaults = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_num_seqs": sequences,
            "max_model_len": max(*prompts, _PROMPT + _DECODE_STEPS, 0) + 8,
            # Each prompt, and each batch of short ones, is to take one step.
            "max_num_batched_tokens": max(*prompts, _PROMPT * sequences, 2048),
        }
        try:
            llm = LLM(model, **{**defaults, **arguments})
        except Exception as error:
            raise MoetuneError(f"vLLM did not start: {summary(error)}") from error
        llm.collective_rpc(gpu_clock.install)
        self._llm, self._engine = llm, llm.llm_engine
        self._random = random.Random(0)
        self._requests = 0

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
        return {"wall": times, "GPU": self._llm.collective_rpc(gpu_clock.read)[0]}
