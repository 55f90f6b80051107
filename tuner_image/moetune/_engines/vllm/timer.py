"""The `Timer` for vLLM."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import chain

import torch
import triton
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from moetune._bench import Environment, Heat, Load, Outcome, Setup
from moetune._config import Config
from moetune._engines.vllm import lookup
from moetune._engines.vllm.backend import serving_backend
from moetune._engines.vllm.experts import VllmExperts
from moetune._engines.vllm.probe import environment_with
from moetune._errors import MoetuneError
from moetune._gpu.floor import Rates
from moetune._gpu.racer import Racer
from moetune._gpu.stopwatch import Stopwatch
from moetune._gpu.triton_cache import noting_kernels
from moetune._gpu.workload import Workload
from moetune._measure.protocol import Kernel

_OWN_CONTEXT_GIB = 1.5


class VllmTimer:
    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise MoetuneError(f"No GPU is usable by the engine's torch {torch.__version__}.")
        if envs.VLLM_BATCH_INVARIANT:
            raise MoetuneError("VLLM_BATCH_INVARIANT is set, under which vLLM reads no config.")
        self._for_life = ExitStack()
        self._for_life.enter_context(set_current_vllm_config(VllmConfig()))
        torch.set_grad_enabled(False)
        self._shared_with = _other_work()
        self._stopwatch = Stopwatch()
        self._device = triton.runtime.driver.active.utils.get_device_properties(0)
        memory = self._device["mem_clock_rate"], self._device["mem_bus_width"]
        self._rates = Rates.measure(self._stopwatch, *memory)
        init_workspace_manager(torch.device("cuda", 0))
        self._racer: Racer | None = None

    def environment(self) -> Environment:
        return environment_with(current_platform.get_device_name(0))

    def load(self, load: Load) -> Setup:
        self._unload()
        shape = load.shape
        lookup.check_support(shape)
        if shape.dtype == "fp8_w8a8" and not current_platform.supports_fp8():
            raise MoetuneError("This GPU has no fp8, so vLLM would not serve with Triton on it.")
        lookup.check_file_name(shape, self.environment().device_name)
        backend = serving_backend(shape, load.moe_backend)
        baseline, source = lookup.baseline(shape)
        try:
            workload = Workload(load, current_platform.fp8_dtype(), "cuda")
            experts = VllmExperts(shape, workload)
            experts.poison(load.max_tokens)  # Sizes the buffers before a graph points into them.
            self._racer = Racer(shape, workload, experts, self._stopwatch)
        except torch.OutOfMemoryError:
            raise MoetuneError(
                f"The GPU has too little free memory for {shape}. "
                "Free it, or tune fewer tokens or a larger TP."
            ) from None
        batches = {n: chain(*self._racer.batches(n, fresh=False)) for n in load.tokens}
        return Setup(
            baseline=baseline,
            baseline_source=source,
            backend=backend,
            shared_memory=self._device["max_shared_mem"],
            needed_keys=lookup.needed_keys(shape),
            optional_keys=lookup.optional_keys(shape),
            down=experts.down_file(load.tokens),
            floors={n: self._rates.floor_us(shape, list(each)) for n, each in batches.items()},
            families=self._families(baseline.at(1), load.tokens),
            shared_with=self._shared_with,
        )

    def kernels(self, heat: Heat) -> dict[Config, list[Kernel]]:
        assert self._racer is not None
        needed = {}
        for config in heat.configs:
            # A config that cannot even be launched fails again in `run`, which says why.
            with noting_kernels(lookup.KERNELS) as needed[config], suppress(Exception):
                self._racer.launch(config, heat.tokens)
        torch.cuda.synchronize()  # A fault belongs to this heat, not to the next.
        return needed

    def run(self, heat: Heat) -> Outcome:
        assert self._racer is not None
        return self._racer.run(heat)

    def _families(self, config: Config, tokens: Sequence[int]) -> dict[int, int]:
        """Triton specialises on the token count. Nothing is compiled yet, so all is noted."""
        needs = {n: tuple(self.kernels(Heat((config,), n, 0))[config]) for n in tokens}
        distinct = list(dict.fromkeys(needs.values()))
        return {count: distinct.index(kernels) for count, kernels in needs.items()}

    def _unload(self) -> None:
        if self._racer is not None:
            self._racer = None
            for kernel in lookup.KERNELS:
                kernel.device_caches.clear()
            gc.collect()
            torch.cuda.empty_cache()


def _other_work() -> str | None:
    """By memory, since a container does not see other containers' processes."""
    free, total = torch.cuda.mem_get_info()
    used = (total - free) / 2**30
    return f"{used:.0f} GiB of its memory were in use" if used > _OWN_CONTEXT_GIB else None
