"""Lets a decision read from the cluster and plan writes, and tells it how those ended.

A decision makes no write itself. Its reconcile applies the planned ones and decides again, until
none is left. A call that fails is not repeated meanwhile, and holds back no other.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune._base.errors import MoetuneError
from moetune_operator._kube.client import refusal
from moetune_operator._resource.names import Key

logger = logging.getLogger("moetune")
P = ParamSpec("P")
T = TypeVar("T")

MAX_LINE = 500  # characters
PENDING = "it is still under way"  # in place of the error of a call that runs in the background


class PendingError(Exception):
    """A call goes on in the background, and its reconcile is woken when it has ended."""


class ActionPlan:
    """The calls of one reconcile. Each has a key, which says what it does."""

    def __init__(self, about: Key) -> None:
        self._about = about
        self.writes: dict[str, Callable[[], object]] = {}
        self.results: dict[str, Any] = {}
        self.errors: dict[str, str] = {}

    def ask(self, key: str, read: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | str:
        """Make a call that changes nothing in the cluster, once. Return its result or its error."""
        if key not in self.results and key not in self.errors:
            self._call(key, partial(read, *args, **kwargs))
        return self.errors[key] if key in self.errors else cast(T, self.results[key])

    def add(self, key: str, write: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> str | None:
        """Plan a write, unless it has already failed. Then return its error."""
        if key not in self.errors:
            self.writes.setdefault(key, partial(write, *args, **kwargs))
        return self.errors.get(key)

    def apply(self) -> None:
        for key in list(self.writes):
            self._call(key, self.writes.pop(key))

    def _call(self, key: str, call: Callable[[], object]) -> None:
        where = {"namespace": self._about[0], "object": self._about[1]}
        try:
            self.results[key] = call()
        except PendingError:
            self.errors[key] = PENDING
        except (DynamicApiError, MoetuneError) as error:
            why = one_line(refusal(error) if isinstance(error, DynamicApiError) else str(error))
            logger.warning("%s/%s: cannot %s: %s", *self._about, key, why, extra=where)
            self.errors[key] = why
        else:
            logger.info("%s/%s: %s", *self._about, key, extra=where)


def one_line(text: str) -> str:
    """Shorten any text to one printable line, for a status or a terminal."""
    words = "".join(c if c.isprintable() else " " for c in text[:2000]).split()
    line = " ".join(words)
    return line if len(line) <= MAX_LINE else line[: MAX_LINE - 1] + "\N{HORIZONTAL ELLIPSIS}"
