"""Stores and finds the operator's runs in the bucket."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from moetune._base.errors import MoetuneError
from moetune._base.schema import digest
from moetune._base.version import VERSION
from moetune._records.result import Result
from moetune._store.bucket import Bucket
from moetune._store.runs import Store
from moetune_operator._runtime.settings import Settings

SHARED = "_shared"  # The scope of the operator's own runs. No namespace can have this name.
_SLOW_SECONDS = 5


@dataclass(frozen=True)
class Stored:
    result: Result
    address: str


class RunStore:
    """Keeps runs by scope: either the one namespace that trusts them, or SHARED."""

    def __init__(self, settings: Settings) -> None:
        s3 = settings.s3
        self._store = Store(Bucket(s3.bucket, s3.prefix, s3.endpoint or None, s3.region or None))
        self._replay = bool(settings.replay_config_map)
        self._outage = 0.0, ""

    def find(self, scopes: Sequence[str], request: str) -> list[Stored]:
        """Return the reusable runs of a request, the newest first."""
        with self._circuit_breaker():
            found = [
                Stored(result, self._store.address(folder, result))
                for folder in (_folder(scope, request, VERSION) for scope in scopes)
                for result in self._store.reusable(folder, replay=self._replay)
            ]
        return sorted(found, key=lambda each: each.result.created, reverse=True)

    def put(self, scope: str, request: str, result: Result) -> str:
        with self._circuit_breaker():
            return self._store.put(_folder(scope, request, result.tuner_version), result)

    @contextmanager
    def _circuit_breaker(self) -> Iterator[None]:
        """After a slow failure, fail at once for a while, to keep the workers free."""
        until, message = self._outage
        if (started := time.monotonic()) < until:
            raise MoetuneError(message)
        try:
            yield
        except MoetuneError as error:
            if (waited := time.monotonic() - started) > _SLOW_SECONDS:
                self._outage = time.monotonic() + 2 * waited, str(error)
            raise


def _folder(scope: str, request: str, tuner_version: str) -> str:
    return f"{scope}/{digest(request, tuner_version)}"
