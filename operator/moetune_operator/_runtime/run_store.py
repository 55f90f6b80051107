"""Stores and finds the operator's runs in the bucket, without making a reconcile wait for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from moetune._base.schema import digest
from moetune._base.version import EARLIER_VERSIONS, VERSION
from moetune._records.result import Result
from moetune._store.bucket import Bucket
from moetune._store.runs import Store
from moetune_operator._runtime.background_calls import BackgroundCalls, Waiter
from moetune_operator._runtime.settings import Settings

SHARED = "_shared"  # The scope of the operator's own runs. No namespace can have this name.
LOOKUP_SECONDS = 3  # After this long, tuning again is better than waiting.


@dataclass(frozen=True)
class Stored:
    result: Result
    address: str


class RunStore:
    """Keeps runs by scope: either the one namespace that trusts them, or SHARED.

    Both methods raise `PendingError` while the bucket has not answered, and wake `waiter` later.
    """

    def __init__(self, settings: Settings) -> None:
        s3 = settings.s3
        self._store = Store(Bucket(s3.bucket, s3.prefix, s3.endpoint or None, s3.region or None))
        self._replay = bool(settings.replay_config_map)
        too_slow = f"The bucket {s3.bucket} did not answer within {LOOKUP_SECONDS} s."
        self._lookups = BackgroundCalls[list[Stored]](4, (LOOKUP_SECONDS, too_slow))
        self._uploads = BackgroundCalls[str](4)

    def find(
        self, scopes: Sequence[str], request: str, waiter: Waiter, pin: str = ""
    ) -> list[Stored]:
        """Return the newest reusable runs of a request, or the ones that a pin names."""
        key = request, tuple(scopes), pin
        return self._lookups.poll(key, partial(self._find, *key), waiter)

    def put(self, scope: str, request: str, result: Result, waiter: Waiter) -> str:
        """Upload a run, and return its address."""
        upload = partial(self._put, scope, request, result)
        return self._uploads.poll((scope, request, result.run), upload, waiter)

    def _find(self, request: str, scopes: Sequence[str], pin: str) -> list[Stored]:
        # An earlier version's run is never reused by itself, but a user may ask for it.
        versions = (VERSION, *EARLIER_VERSIONS) if pin else (VERSION,)
        found = [
            Stored(result, self._store.address(folder, result))
            for folder in (_folder(scope, request, each) for scope in scopes for each in versions)
            for result in self._store.reusable(folder, replay=self._replay, name_prefix=pin)
        ]
        return sorted(found, key=lambda each: each.result.created, reverse=True)

    def _put(self, scope: str, request: str, result: Result) -> str:
        address = self._store.put(_folder(scope, request, result.tuner_version), result)
        self._lookups.forget(lambda key: isinstance(key, tuple) and key[0] == request)
        return address


def _folder(scope: str, request: str, tuner_version: str) -> str:
    return f"{scope}/{digest(request, tuner_version)}"
