"""How a decision asks for an action, and learns that it failed."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune._base.errors import MoetuneError
from moetune_operator._kube.client import refusal
from moetune_operator._resource.names import Key

logger = logging.getLogger("moetune")


@dataclass(frozen=True)
class Action:
    key: str  # says what it does, and names its fault


@dataclass(frozen=True)
class Delete(Action):
    kind: str
    name: str


A = TypeVar("A", bound=Action)


class Agenda(Generic[A]):
    """Gathers the actions of one decision."""

    def __init__(self, faults: Mapping[str, str]) -> None:
        self._faults = faults
        self.actions: list[A] = []

    def attempt(self, action: A) -> str | None:
        """Decide on an action, unless it has just failed: then say why."""
        fault = self._faults.get(action.key)
        if fault is None and all(action.key != other.key for other in self.actions):
            self.actions.append(action)
        return fault


def carry_out(action: A, apply: Callable[[A], None], about: Key, faults: dict[str, str]) -> None:
    """A failure is noted and not raised, so that it holds back nothing else."""
    where = {"namespace": about[0], "object": about[1]}
    try:
        apply(action)
    except (DynamicApiError, MoetuneError) as error:
        fault = one_line(refusal(error) if isinstance(error, DynamicApiError) else str(error))
        logger.warning("%s/%s: cannot %s: %s", *about, action.key, fault, extra=where)
        faults[action.key] = fault
    else:
        logger.info("%s/%s: %s", *about, action.key, extra=where)


def one_line(text: str) -> str:
    """Fit for a status and a terminal, whatever a pod wrote."""
    words = "".join(c if c.isprintable() else " " for c in text[:2000]).split()
    return " ".join(words)[:500]
