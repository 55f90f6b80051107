"""Workers with no GPU whose faults are chosen by a config's GROUP_SIZE_M."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

from moetune._base.errors import MoetuneError, NothingToTuneOnGpuError
from moetune._kernel.benchmark import Timing
from moetune._kernel.candidate import OnBackend, Prepared
from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.protocol import Kernel
from moetune._kernel.setup import Backend, Environment, KernelInfo

CUTLASS = Backend(name="VLLM_CUTLASS", reads_files=False, flag="--moe-backend triton")

GOOD, NO_COMPILE, COMPILER_DIES, COMPILER_HANGS, RAISES, DIES, HANGS, KILLED = (
    Config(16, 16, 16, group, 4, 2) for group in range(1, 9)
)


def built(kernel):
    return Path(os.environ["TRITON_CACHE_DIR"], kernel.specialisation)


def kernel_of(config):
    return Kernel("none", "none", str(config.group_m), ("cuda", 90, 32))


class Timer:
    def environment(self):
        versions = dict.fromkeys(["engine_version", "triton_version", "torch_version"], "0")
        return Environment(device_name="simulated", engine="vllm", kernel_digest="0", **versions)

    def pid(self):
        return os.getpid()

    def load(self, spec):
        self.shape = spec.shape
        return KernelInfo(baseline=ConfigByTokens.of([(1, GOOD)]), baseline_source="heuristic")

    def prepare(self, backend):
        return Prepared(why_no_plugin="this engine has none")

    def kernels(self, request):
        return {config: [kernel_of(config)] for config in request.configs}

    def run(self, request):
        assert all(built(kernel_of(config)).exists() for config in request.configs)
        if RAISES in request.configs:
            raise RuntimeError("an illegal memory access was encountered")
        if DIES in request.configs:
            os.kill(os.getpid(), signal.SIGSEGV)
        if KILLED in request.configs:
            os.kill(os.getpid(), signal.SIGKILL)
        if HANGS in request.configs:
            time.sleep(600)
        return {config: Timing(((float(self.shape.experts),),)) for config in request.configs}


class BackendTimer(Timer):
    """Each config takes as many microseconds as there are experts."""

    stall = 1000  # spoils the first timing of the permute kernels

    def kernels(self, request):
        return {}

    def load(self, spec):
        self.tokens = spec.tokens
        return super().load(spec)

    def run(self, request):
        def time(candidate):
            ratio = 1.25 if request.tokens < 100 else 0.5
            return self.shape.experts * (ratio if isinstance(candidate, OnBackend) else 1.0)

        return {c: Timing(((time(c),) * request.repetitions,)) for c in request.configs}

    def other_backends(self):
        return ["absent", "fatal", "cutlass"]

    def prepare(self, name):
        if name == "absent":
            raise MoetuneError("not installed")
        if name == "fatal":
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().prepare(name)

    def release(self, name):
        pass

    def permutes(self):
        stall, self.stall = self.stall, 0
        cuda = {"cuda_permute": 10 + stall, "cuda_unpermute": 5 + stall}
        return {n: cuda | {"triton_permute": n, "triton_unpermute": 9} for n in self.tokens}


class DefaultTimer(BackendTimer):
    """The server's own backend is not Triton."""

    def load(self, spec):
        return replace(super().load(spec), backend=CUTLASS)

    def flag_of(self, backend):
        return {CUTLASS.name: "cutlass"}[backend]


class WithoutFp8(Timer):
    def load(self, spec):
        raise NothingToTuneOnGpuError("There is nothing to tune on this GPU.")


class Witness(Timer):
    """Gives as its time the number of its node and of its GPU."""

    def run(self, request):
        place = float(os.environ["TEST_NODE"]), float(os.environ["CUDA_VISIBLE_DEVICES"])
        return {config: Timing((place,)) for config in super().run(request)}


class Child(Timer):
    """Gives as its time its parent's id and the number of its GPU."""

    def run(self, request):
        assert os.environ.get("OMP_NUM_THREADS") == "1"  # whether Ray started it or not
        assert os.environ["HIP_VISIBLE_DEVICES"] == os.environ["CUDA_VISIBLE_DEVICES"]
        place = float(os.getppid()), float(os.environ["CUDA_VISIBLE_DEVICES"])
        return {config: Timing((place,)) for config in super().run(request)}


class Compiler:
    def compile(self, kernel):
        if kernel == kernel_of(NO_COMPILE):
            raise ValueError("PassManager::run failed")
        if kernel == kernel_of(COMPILER_DIES):
            os.kill(os.getpid(), signal.SIGSEGV)
        if kernel == kernel_of(COMPILER_HANGS):
            time.sleep(600)
        built(kernel).parent.mkdir(exist_ok=True)
        built(kernel).touch()
