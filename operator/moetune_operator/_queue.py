"""Runs one reconcile at a time for each job, however many events ask for it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

logger = logging.getLogger("moetune")
Key = tuple[str, str]  # namespace and name


class WorkQueue:
    def __init__(
        self, work: Callable[[Key], Awaitable[bool]], workers: int = 4, max_delay: float = 60
    ) -> None:
        """`work` is tried again, with back-off, while it returns False or raises."""
        self._work, self._max_delay = work, max_delay
        self._slots = asyncio.Semaphore(workers)
        self._active: dict[Key, tuple[asyncio.Event, asyncio.Task[None]]] = {}

    def add(self, key: Key) -> None:
        if key not in self._active:
            asked = asyncio.Event()
            self._active[key] = asked, asyncio.create_task(self._drain(key, asked))
        self._active[key][0].set()

    async def _drain(self, key: Key, asked: asyncio.Event) -> None:
        delay = min(1, self._max_delay)
        while True:
            async with self._slots:
                asked.clear()
                try:
                    done = await self._work(key)
                except Exception:
                    logger.exception("%s/%s: the reconcile failed", *key)
                    done = False
            if done and not asked.is_set():
                del self._active[key]
                return
            if not done:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asked.wait(), delay)
                delay = min(delay * 2, self._max_delay)
