"""An engine's answer about a server's MoE layers. Imports only the standard library."""

from dataclasses import dataclass

from moetune._kernel.setup import Backend
from moetune._kernel.shape import Shape


@dataclass(frozen=True)
class ServedLayer:
    """One kind of MoE layer on one rank."""

    shape: Shape | None  # as the Triton backend holds it, or None if that cannot serve it
    backend: Backend  # that the server uses
    count: int = 1  # of such layers
