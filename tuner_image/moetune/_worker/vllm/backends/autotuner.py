"""Tells whether FlashInfer's autotuner has worked. If not, its kernels run on a slow default."""

import sys
from typing import Any

from moetune._kernel.setup import AUTOTUNER_FAILED


def forget_autotuning() -> None:
    if tuner := _autotuner():
        tuner.reset_statistics()


def autotuning_failure() -> str | None:
    """Return a reason if every tactic of a MoE operation has failed for some size of its inputs.

    FlashInfer raises no error then. Some failures are normal, as not every tactic fits every size.
    """
    stats = (tuner := _autotuner()) and tuner.stats
    for operation, failures in stats.failed_profiling_count.items() if stats else ():
        # Each failure is of one size and one runner, and each success of one size.
        sizes = {getattr(each, "nearest_profile", each) for each in failures}
        successes = stats.tuned_op_successful_configs.get(operation, 0)
        if "moe" in operation.lower() and successes < len(sizes):
            return f"{AUTOTUNER_FAILED} on every tactic of {operation}"
    return None


def _autotuner() -> Any:
    module = sys.modules.get("flashinfer.autotuner")
    return module and module.AutoTuner.get()
