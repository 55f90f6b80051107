"""The operator with a fault. Arguments: the fault, a file for its notes, and the operator's own."""

import asyncio
import json
import os
import re
import signal
import sys
import threading
from pathlib import Path

from moetune._store.bucket import Bucket
from moetune_operator.__main__ import main
from moetune_operator._controller import handlers, leader_lease  # noqa: F401  (for a quick fork)
from moetune_operator._injection import webhook
from moetune_operator._kube.client import Api
from moetune_operator._runtime import kopf_setup  # noqa: F401

fault, notes = sys.argv.pop(1), Path(sys.argv.pop(1))


def die_if_new(*step):
    line = re.sub(r"\b[0-9a-f]{5,}\b", "#", json.dumps(step))
    if line not in notes.read_text().splitlines():
        with notes.open("a") as file:
            print(line, file=file)
        os.kill(os.getpid(), signal.SIGKILL)


def die_after_each_write():
    call, create = Api._call, Bucket.create
    # Or else one thread's death could come between another's write and its note of that.
    one_at_a_time = threading.Lock()

    def calling(self, verb, path, body=None, **options):
        if verb == "get" or "/leases" in path:
            return call(self, verb, path, body, **options)
        with one_at_a_time:
            answer = call(self, verb, path, body, **options)
            name, message = (
                body.get("metadata", {}).get("name"),
                body.get("status", {}).get("message"),
            )
            die_if_new(verb, path, name, message)
        return answer

    def creating(self, key, text):
        with one_at_a_time:
            create(self, key, text)
            die_if_new("upload", key)

    Api._call, Bucket.create = calling, creating
    leader_lease.new_identity = lambda: "the same"  # so that no fork waits for the Lease to expire
    notes.touch()
    while child := os.fork():
        os.waitpid(child, 0)


def index_slowly():
    index = webhook._index_status

    async def slowly(**arguments):
        await asyncio.sleep(2)
        return await index(**arguments)

    webhook._index_status = slowly


if fault == "dies":
    die_after_each_write()
elif fault == "indexes slowly":
    index_slowly()
else:
    webhook.inject_first = lambda *args: 1 / 0
main()
