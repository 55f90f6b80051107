"""The `Timer` for vLLM."""

import gc
import hashlib
from contextlib import ExitStack, suppress

import torch
import triton
import vllm
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from moetune._bench import Environment, Heat, Outcome, Setup
from moetune._config import Config
from moetune._engines.vllm import lookup
from moetune._engines.vllm.backend import serving_backend
from moetune._engines.vllm.experts import VllmExperts
from moetune._errors import MoetuneError
from moetune._gpu.racer import Racer
from moetune._gpu.stopwatch import Stopwatch
from moetune._gpu.triton_cache import noting_kernels
from moetune._gpu.workload import Workload
from moetune._measure.protocol import Kernel
from moetune._shape import Shape


class VllmTimer:
    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise MoetuneError(f"No GPU is usable by the engine's torch {torch.__version__}.")
        if envs.VLLM_BATCH_INVARIANT:
            raise MoetuneError("VLLM_BATCH_INVARIANT is set, under which vLLM reads no config.")
        self._for_life = ExitStack()
        self._for_life.enter_context(set_current_vllm_config(VllmConfig()))
        torch.set_grad_enabled(False)
        self._stopwatch = Stopwatch()
        init_workspace_manager(torch.device("cuda", 0))
        self._racer: Racer | None = None

    def environment(self) -> Environment:
        return Environment(
            device_name=current_platform.get_device_name(0),
            engine="vllm",
            engine_version=vllm.__version__,
            triton_version=triton.__version__,
            torch_version=str(torch.__version__),
            kernel_digest=hashlib.sha256(lookup.KERNEL.src.encode()).hexdigest()[:16],
        )

    def load(self, shape: Shape, max_tokens: int, moe_backend: str) -> Setup:
        self._unload()
        if shape.dtype == "fp8_w8a8" and not current_platform.supports_fp8():
            raise MoetuneError("This GPU has no fp8, so vLLM would not serve with Triton on it.")
        lookup.check_file_name(shape, self.environment().device_name)
        backend = serving_backend(shape, moe_backend)
        baseline, source = lookup.baseline(shape)
        try:
            workload = Workload(shape, max_tokens, current_platform.fp8_dtype(), "cuda")
            experts = VllmExperts(shape, workload)
            experts.poison(max_tokens)  # Sizes the buffers once, before a graph points into them.
            self._racer = Racer(shape, workload, experts, self._stopwatch)
        except torch.OutOfMemoryError:
            raise MoetuneError(
                f"The GPU has too little free memory for {shape}. "
                "Free it, or tune fewer tokens or a larger TP."
            ) from None
        device = triton.runtime.driver.active.utils.get_device_properties(0)
        return Setup(
            baseline=baseline,
            baseline_source=source,
            backend=backend,
            shared_memory=device["max_shared_mem"],
        )

    def kernels(self, heat: Heat) -> dict[Config, list[Kernel]]:
        assert self._racer is not None
        needed = {}
        for config in heat.configs:
            # A config that cannot even be launched fails again in `run`, which says why.
            with noting_kernels([lookup.KERNEL]) as needed[config], suppress(Exception):
                self._racer.launch(config, heat.tokens)
        torch.cuda.synchronize()  # A fault belongs to this heat, not to the next.
        return needed

    def run(self, heat: Heat) -> Outcome:
        assert self._racer is not None
        return self._racer.run(heat)

    def _unload(self) -> None:
        if self._racer is not None:
            self._racer = None
            lookup.KERNEL.device_caches.clear()
            gc.collect()
            torch.cuda.empty_cache()
