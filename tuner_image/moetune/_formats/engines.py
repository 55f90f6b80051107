"""Lists the engines. To add one, describe it in a module here, and give it a worker package."""

from collections.abc import Mapping
from enum import StrEnum

from moetune._formats import sglang, vllm
from moetune._formats.engine import Engine, Feature
from moetune._kernel.setup import Environment


class EngineName(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


ENGINES: Mapping[str, Engine] = {engine.name: engine for engine in (vllm.ENGINE, sglang.ENGINE)}


def engines_with(feature: Feature) -> list[Engine]:
    return [engine for engine in ENGINES.values() if feature in engine.features]


def titles_with(feature: Feature) -> str:
    """Name the engines that have a feature, for a message."""
    return " or ".join(engine.title for engine in engines_with(feature))


def describe(env: Environment) -> str:
    others = f"Triton {env.triton_version}, torch {env.torch_version}"
    return f"{env.device_name}, {ENGINES[env.engine].title} {env.engine_version}, {others}"
