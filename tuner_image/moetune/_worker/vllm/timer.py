"""The `Timer` for vLLM."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from moetune._base.errors import MoetuneError
from moetune._formats.engines import EngineName
from moetune._kernel.config import LOWEST_TILE, Schedule
from moetune._kernel.setup import Environment, Load, Setup
from moetune._worker.gpu.benchmark import Racer
from moetune._worker.gpu.lora_workload import AdapterLoad, AdapterReference
from moetune._worker.gpu.timer import Gpu, GpuTimer, fitting
from moetune._worker.gpu.workload import Workload
from moetune._worker.probe import environment_with
from moetune._worker.vllm import lookup
from moetune._worker.vllm.backend import serving_backend
from moetune._worker.vllm.experts import VllmExperts

if TYPE_CHECKING:
    from moetune._worker.vllm.backends.compare import Contest


class VllmTimer(GpuTimer):
    """What only LoRA or a comparison needs is imported then, so that a plain tuning starts soon."""

    def __init__(self, gpu: Gpu) -> None:
        if envs.VLLM_BATCH_INVARIANT:
            raise MoetuneError("VLLM_BATCH_INVARIANT is set, under which vLLM reads no config.")
        super().__init__(gpu, lookup.KERNELS)
        self._for_life = ExitStack()
        self._for_life.enter_context(set_current_vllm_config(VllmConfig()))
        init_workspace_manager(torch.device(gpu.device, 0))
        self._loaded: tuple[Load, Workload, VllmExperts] | None = None

    def environment(self) -> Environment:
        return environment_with(EngineName.VLLM, current_platform.get_device_name(0))

    def load(self, load: Load) -> Setup:
        self._loaded = None
        self._unload()
        return self._load_lora(load) if load.adapters else self._load_experts(load)

    def rivals(self) -> list[str]:
        from moetune._worker.vllm.backends.layer import rival_names

        return rival_names()

    def duel(self, name: str, tuned: Schedule, rounds: int) -> dict[int, float]:
        return self._contest().duel(name, tuned, rounds)

    def permutes(self, rounds: int) -> dict[int, dict[str, float]]:
        return self._contest().permutes(rounds)

    def _contest(self) -> "Contest":
        from moetune._worker.vllm.backends.compare import Contest

        assert self._loaded is not None
        return Contest(self._gpu, *self._loaded)

    def _load_experts(self, load: Load) -> Setup:
        shape, self._functions = load.shape, list(lookup.KERNELS)
        lookup.check_support(shape)
        if shape.dtype == "fp8_w8a8" and not current_platform.supports_fp8():
            raise MoetuneError("This GPU has no fp8, so vLLM would not serve with Triton on it.")
        lookup.check_file_name(shape, self.environment().device_name)
        backend = serving_backend(shape, load.moe_backend, with_lora=load.with_lora)
        baseline, source = lookup.baseline(shape)
        with fitting(shape):
            workload = Workload(load, current_platform.fp8_dtype(), self._gpu.device)
            experts = VllmExperts(shape, workload, load.with_lora)
            experts.poison(load.max_tokens)  # Sizes the buffers before a graph points into them.
            self._mount(shape, workload, experts)
        self._loaded = load, workload, experts
        return replace(
            self._setup(load, baseline, source),
            heuristic=None if source == "heuristic" else lookup.heuristic(shape),
            backend=backend,
            needed_keys=lookup.needed_keys(shape),
            optional_keys=lookup.optional_keys(shape),
            low_tile=LOWEST_TILE,
            down=None if load.with_lora else experts.down_file(load.tokens),
        )

    def _load_lora(self, load: Load) -> Setup:
        from moetune._worker.vllm.lora import FUNCTIONS, LoraKernels

        self._functions = FUNCTIONS
        with fitting(f"{load.shape} with {load.adapters}"):
            adapters = AdapterLoad(load, self._gpu.device)
            kernels, reference = LoraKernels(load, adapters), AdapterReference(adapters)
        self._racer = Racer(adapters.routings, kernels, reference, self._gpu.stopwatch)
        return Setup(
            baseline=kernels.baseline(),
            baseline_source="heuristic",
            lora=kernels.setup(load.tokens),
        )
