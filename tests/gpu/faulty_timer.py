"""vLLM's real timer, in which two configs go wrong, and DeepGEMM seems to be installed."""

from moetune._kernel.config import Config

KILLS_CONTEXT, SKIPS_WORK = Config(16, 32, 32, 2, 4, 2), Config(16, 32, 32, 4, 4, 2)


def start():
    from moetune._worker.vllm.start import start_timer

    timer = start_timer()
    import torch
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    launch = triton_moe.invoke_fused_moe_triton_kernel

    def faulty(*args, **kwargs):
        config = Config.from_settings(args[11])
        if config == KILLS_CONTEXT:
            torch.zeros(1, device="cuda")[
                torch.full((1,), 9, device="cuda")
            ]  # a device-side assert
        # Leaves the scratch buffers as they were, which may be with the right answer.
        return None if config == SKIPS_WORK else launch(*args, **kwargs)

    triton_moe.invoke_fused_moe_triton_kernel = faulty
    triton_moe.is_deep_gemm_e8m0_used = lambda: True  # Without it, no `_down` file is read.
    return timer
