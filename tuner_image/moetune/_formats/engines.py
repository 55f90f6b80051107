"""The engines, by name. Imports none of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from moetune._formats import sglang, vllm
from moetune._kernel.config import Settings
from moetune._kernel.setup import Environment
from moetune._kernel.shape import Shape


class EngineName(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


@dataclass(frozen=True)
class Engine:
    title: str
    folder_variable: str
    extra_keys: frozenset[str]
    file_name: Callable[[Shape, str], str]  # by the GPU's name
    file_text: Callable[[Mapping[int, Settings], str], str]  # by Triton's version
    subfolder: Callable[[str], str]  # likewise: where the files lie in the variable's folder
    package_folder: str  # is read as the variable's folder is, where that is not set
    takes_whole_configs: bool  # Each entry needs all six keys.


ENGINES: Mapping[str, Engine] = {
    EngineName.VLLM: Engine(
        "vLLM",
        vllm.FOLDER_VARIABLE,
        vllm.EXTRA_KEYS,
        vllm.file_name,
        vllm.file_text,
        lambda triton_version: "",
        vllm.PACKAGE_FOLDER,
        takes_whole_configs=False,
    ),
    EngineName.SGLANG: Engine(
        "SGLang",
        sglang.FOLDER_VARIABLE,
        sglang.EXTRA_KEYS,
        sglang.file_name,
        sglang.file_text,
        sglang.subfolder,
        sglang.PACKAGE_FOLDER,
        takes_whole_configs=True,
    ),
}


def describe(env: Environment) -> str:
    others = f"Triton {env.triton_version}, torch {env.torch_version}"
    return f"{env.device_name}, {ENGINES[env.engine].title} {env.engine_version}, {others}"
