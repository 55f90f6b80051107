"""Elects one controller by a Lease, since two would each start Jobs up to the GPU cap."""

import logging
import os
import secrets
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

from kubernetes.dynamic.exceptions import ConflictError, DynamicApiError
from urllib3.exceptions import HTTPError

from moetune_operator._kube.client import Api, new_object
from moetune_operator._resource.names import Manifest

logger = logging.getLogger("moetune")

RETRY_SECONDS = 2
_DURATION_SECONDS = 15  # Another controller takes over a Lease that is unchanged for this long.
_VALID_SECONDS = 10  # The holder stops writing this long after its last renewal, well before that.


def new_identity() -> str:
    return f"{os.environ.get('POD_ID')}_{secrets.token_hex(4)}"


class LeaderLease:
    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._identity = new_identity()
        self._valid_until = 0.0
        self._observed = "", 0.0  # another holder's last version, and when we first saw it
        self._released = threading.Event()
        self._lock = threading.Lock()

    def is_held(self) -> bool:
        return time.monotonic() < self._valid_until

    def try_acquire(self) -> bool:
        """Take the Lease if it is free or has expired, and then keep renewing it."""
        lease = self._api.get("Lease", self._namespace, self._name)
        if lease and _holder(lease) not in ("", self._identity):
            # Expiry goes by our own clock, since the holder's may differ.
            if (version := lease["metadata"]["resourceVersion"]) != self._observed[0]:
                if not self._observed[0]:
                    logger.info("Waiting for the Lease %s of %s", self._name, _holder(lease))
                self._observed = version, time.monotonic()
            if time.monotonic() - self._observed[1] < _DURATION_SECONDS:
                return False
        if acquired := self._write(lease, self._identity):
            threading.Thread(target=self._keep_renewing, daemon=True).start()
        return acquired

    def release(self) -> None:
        """Stop writing, and let the next controller start at once."""
        self._released.set()
        with self._lock, suppress(DynamicApiError, HTTPError):
            self._valid_until = 0
            lease = self._api.get("Lease", self._namespace, self._name)
            if lease and _holder(lease) == self._identity:
                self._write(lease, "")

    def _keep_renewing(self) -> None:
        while not self._released.wait(RETRY_SECONDS):
            # While the API server is away we only stop writing: nobody else can lead either.
            with self._lock, suppress(DynamicApiError, HTTPError):
                lease = self._api.get("Lease", self._namespace, self._name)
                if self._released.is_set():
                    return
                if lease and _holder(lease) != self._identity:
                    logger.error("Another controller has taken the Lease %s. Exiting", self._name)
                    os._exit(1)  # What we hold in memory is out of date.
                self._write(lease, self._identity)

    def _write(self, lease: Manifest | None, holder: str) -> bool:
        """Return False if another controller wrote first."""
        started, now = time.monotonic(), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _DURATION_SECONDS}
        new = new_object("Lease", {"name": self._name, "namespace": self._namespace})
        body = (lease or new) | {"spec": spec | {"renewTime": now}}
        try:
            written = self._api.replace(body) if lease else self._api.create(body)
        except ConflictError:
            return False
        if written and holder:
            self._valid_until = started + _VALID_SECONDS
        return written is not None


def _holder(lease: Manifest) -> str:
    return str(lease.get("spec", {}).get("holderIdentity") or "")
