"""The processes that tune each engine."""

from collections.abc import Mapping

from moetune._engines.catalogue import EngineName
from moetune._engines.sglang import workers as sglang
from moetune._engines.vllm import workers as vllm
from moetune._measure.protocol import Workers

WORKERS: Mapping[str, Workers] = {EngineName.VLLM: vllm.WORKERS, EngineName.SGLANG: sglang.WORKERS}
