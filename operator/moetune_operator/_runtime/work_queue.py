"""Runs one reconcile at a time for each key, however many events ask for it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from moetune_operator._resource.names import Key
from moetune_operator._runtime import metrics

logger = logging.getLogger("moetune")
_WORKERS = 3


class ReconcileResult(NamedTuple):
    done: bool = True
    again_in: float | None = None  # seconds


class WorkQueue:
    def __init__(
        self, kind: str, work: Callable[[Key], Awaitable[ReconcileResult]], max_delay: float = 30
    ) -> None:
        """`work` is retried with exponential backoff while it raises or is not done."""
        self._kind, self._work, self._max_delay = kind, work, max_delay
        self._slots = asyncio.Semaphore(_WORKERS)
        self._active: dict[Key, tuple[asyncio.Event, asyncio.Task[None]]] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}

    def add(self, key: Key, after: float = 0) -> None:
        """Queue a key, now or after a delay. This replaces a delayed call that is still waiting."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if after:
            self._timers[key] = asyncio.get_running_loop().call_later(after, self.add, key)
            return
        if key not in self._active:
            asked = asyncio.Event()
            self._active[key] = asked, asyncio.create_task(self._drain(key, asked))
        self._active[key][0].set()

    async def _drain(self, key: Key, asked: asyncio.Event) -> None:
        delay = min(1, self._max_delay)
        while True:
            async with self._slots:
                asked.clear()
                done, again_in = await self._try(key)
            if again_in is not None:
                self.add(key, after=max(again_in, 0.1))
            if done and not asked.is_set():
                del self._active[key]
                return
            if not done:
                metrics.ERRORS.labels(self._kind).inc()
                with suppress(TimeoutError):
                    await asyncio.wait_for(asked.wait(), delay)
                delay = min(delay * 2, self._max_delay)

    async def _try(self, key: Key) -> ReconcileResult:
        try:
            with metrics.RECONCILES.labels(self._kind).time():
                return await self._work(key)
        except Exception:
            logger.exception("%s/%s: the %s's reconcile failed", *key, self._kind)
            return ReconcileResult(done=False)
