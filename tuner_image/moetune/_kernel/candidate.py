"""The ways to compute a layer that a timer can launch. Imports only the standard library."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from moetune._kernel.config import Config, Extra

TRITON = "triton"


class OnBackend(NamedTuple):
    """A backend's own kernel, or one of the plugin's kernels on that backend's weights."""

    backend: str  # its --moe-backend
    kernel: str = ""
    parameters: Extra = ()


Candidate = Config | OnBackend  # A config is one of the engine's Triton kernel.
C = TypeVar("C", bound=Candidate)


@dataclass(frozen=True)
class Prepared:
    """What a timer knows of a backend's layer once it has built it."""

    # The layer and the backend as the plugin's table names them. Empty if the plugin stands aside.
    layer: dict[str, int | str] = field(default_factory=dict)
    experts_class: str = ""
    why_no_plugin: str = ""
