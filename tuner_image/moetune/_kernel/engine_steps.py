"""Defines the steps of the whole engine that are timed. Imports only the standard library."""

import math
from dataclasses import dataclass

DECODE_STEPS, WARM_UP = 24, 4  # on each clock, and before both
DEFAULT_ALL_TO_ALL = "allgather_reducescatter"  # the only one of vLLM's that needs no peer

StepTimes = dict[str, list[float]]  # milliseconds on the clocks "GPU" and "wall"


@dataclass(frozen=True)
class EngineSettings:
    """What the engine makes of a server's flags, on this GPU."""

    all_to_all: str
    graph_sizes: tuple[int, ...]  # the token counts that get a CUDA graph
    max_length: int  # of a sequence
    tokens_per_sequence: int  # in a decode step, with the speculative ones
    site_packages: str  # the folder that holds the engine


def steps_to_start(batch: int, context: int, budget: int) -> int:
    """Return ample steps for a batch to get past its prompts, at `budget` tokens a step."""
    return math.ceil(1.5 * batch * context / budget) + 2 * WARM_UP
