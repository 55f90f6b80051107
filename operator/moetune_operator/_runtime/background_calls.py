"""Runs slow calls in threads of their own, so that they hold up no reconcile worker."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from moetune._base.errors import MoetuneError, summary
from moetune_operator._resource.names import Key
from moetune_operator._runtime.actions import PendingError

T = TypeVar("T")
Waiter = tuple[Callable[[Key], None], Key]  # what to call, and with what, when the outcome is there

_GRACE_SECONDS = 0.5  # A healthy call ends within this, which saves a second reconcile.
_KEEP_RESULT_SECONDS, _KEEP_ERROR_SECONDS = 10, 60
_MAX_BACKOFF_SECONDS = 30


@dataclass
class _Call(Generic[T]):
    future: Future[T]
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    error: str | None = None  # of this try, or of the one before while this one runs
    backoff: float = 1
    waiters: set[Waiter] = field(default_factory=set)

    def ended_before(self, seconds: float) -> bool:
        return self.ended is not None and time.monotonic() - self.ended > seconds

    def runs_for(self, seconds: float) -> bool:
        return not self.future.done() and time.monotonic() - self.started > seconds


class BackgroundCalls(Generic[T]):
    def __init__(self, threads: int, timeout: tuple[float, str] | None = None) -> None:
        """`timeout` is the seconds after which a call counts as failed, and the message then."""
        self._pool, self._timeout = ThreadPoolExecutor(threads), timeout
        self._lock = threading.RLock()
        self._calls: dict[Hashable, _Call[T]] = {}

    def poll(self, key: Hashable, function: Callable[[], T], waiter: Waiter) -> T:
        """Start the call unless it is under way, and return its result if it has one.

        Raise `PendingError` while the first try runs. After a failure, raise that error until a
        later try has succeeded. Polling starts those tries, with exponential backoff.
        """
        with self._lock:
            self._drop_old()
            call, others_are_slow = self._calls.get(key), self._is_slow()
            if is_due := call is None or bool(call.error and call.ended_before(call.backoff)):
                call = self._start(key, function, call)
        assert call is not None
        if is_due and not others_are_slow:
            wait([call.future], _GRACE_SECONDS)
        with self._lock:
            if not call.future.done():
                call.waiters.add(waiter)
            elif (error := call.future.exception()) is None:
                return call.future.result()
            else:
                raise MoetuneError(_message(error))
        if self._timeout and call.runs_for(self._timeout[0]):
            raise MoetuneError(self._timeout[1])
        raise MoetuneError(call.error) if call.error else PendingError

    def forget(self, matches: Callable[[Hashable], bool]) -> None:
        """Drop the outcomes that are out of date, so that the next poll calls again."""
        with self._lock:
            self._calls = {key: call for key, call in self._calls.items() if not matches(key)}

    def _start(self, key: Hashable, function: Callable[[], T], failed: _Call[T] | None) -> _Call[T]:
        call = self._calls[key] = _Call(self._pool.submit(function))
        if failed:
            call.error, call.backoff = failed.error, min(2 * failed.backoff, _MAX_BACKOFF_SECONDS)
        call.future.add_done_callback(lambda _: self._finish(call))
        return call

    def _finish(self, call: _Call[T]) -> None:
        with self._lock:
            error = call.future.exception()
            call.ended, call.error = time.monotonic(), _message(error) if error else None
        for wake, key in call.waiters:
            wake(key)

    def _is_slow(self) -> bool:
        return any(call.runs_for(_GRACE_SECONDS) for call in self._calls.values())

    def _drop_old(self) -> None:
        self._calls = {
            key: call
            for key, call in self._calls.items()
            if not call.ended_before(_KEEP_ERROR_SECONDS if call.error else _KEEP_RESULT_SECONDS)
        }


def _message(error: BaseException) -> str:
    return str(error) if isinstance(error, MoetuneError) else summary(error)
