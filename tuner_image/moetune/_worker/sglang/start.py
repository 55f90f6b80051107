"""Builds the worker that tunes SGLang."""

import os

from moetune._base.errors import MoetuneError
from moetune._formats.sglang import ENGINE, FOLDER_VARIABLE, subfolder
from moetune._kernel.protocol import Timer
from moetune._worker.probe import environment_with


def start_timer() -> Timer:
    # The baseline is what SGLang does without us, and not an earlier run's file.
    os.environ.pop(FOLDER_VARIABLE, None)
    try:
        subfolder(environment_with(ENGINE, "").triton_version)
    except ValueError as error:
        raise MoetuneError(f"{error}.") from None
    from moetune._worker.gpu.timer import Gpu
    from moetune._worker.gpu.triton_cache import warming_up

    with warming_up(driver=True):
        from moetune._worker.sglang.timer import SglangTimer

    return SglangTimer(Gpu.open())
