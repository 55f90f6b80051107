"""Lets a decision ask for actions, and tells it which of them failed."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune._base.errors import MoetuneError
from moetune_operator._kube.client import refusal
from moetune_operator._resource.names import Key

logger = logging.getLogger("moetune")


MAX_LINE = 500  # characters
PENDING = "it is still under way"  # in place of the error of an action that runs in the background


class PendingError(Exception):
    """An action goes on in the background, and its reconcile is woken when it has ended."""


@dataclass(frozen=True)
class Action:
    key: str  # says what the action does, and identifies its error


@dataclass(frozen=True)
class Delete(Action):
    kind: str
    name: str


A = TypeVar("A", bound=Action)


class ActionPlan(Generic[A]):
    """Collects the actions of one decision."""

    def __init__(self, errors: Mapping[str, str]) -> None:
        self._errors = errors
        self.actions: list[A] = []

    def add(self, action: A) -> str | None:
        """Add an action, unless it has already failed in this reconcile. Then return its error."""
        error = self._errors.get(action.key)
        if error is None and all(action.key != other.key for other in self.actions):
            self.actions.append(action)
        return error


def apply_action(action: A, apply: Callable[[A], None], about: Key, errors: dict[str, str]) -> None:
    """Apply an action. A failure goes into `errors`, so that it holds back no other action."""
    where = {"namespace": about[0], "object": about[1]}
    try:
        apply(action)
    except PendingError:
        errors[action.key] = PENDING
    except (DynamicApiError, MoetuneError) as error:
        why = one_line(refusal(error) if isinstance(error, DynamicApiError) else str(error))
        logger.warning("%s/%s: cannot %s: %s", *about, action.key, why, extra=where)
        errors[action.key] = why
    else:
        logger.info("%s/%s: %s", *about, action.key, extra=where)


def one_line(text: str) -> str:
    """Shorten any text to one printable line, for a status or a terminal."""
    words = "".join(c if c.isprintable() else " " for c in text[:2000]).split()
    line = " ".join(words)
    return line if len(line) <= MAX_LINE else line[: MAX_LINE - 1] + "\N{HORIZONTAL ELLIPSIS}"
