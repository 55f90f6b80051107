import asyncio

import pytest
from urllib3.exceptions import HTTPError

from moetune_operator._controller import log_reader
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._servers.log_facts import MAX_BYTES
from tests.samples import H100_FILE, server_log
from tests.tenant import serving_pod

WHOLE = server_log(H100_FILE)


class Kubelet:
    """Gives each of its answers once. A further read is an error."""

    def __init__(self, *answers):
        self.answers = list(answers)

    def log(self, namespace, pod, container, limit_bytes):
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer.encode()[:limit_bytes]


def pod(ready=True, restarts=0):
    body = serving_pod()
    body["metadata"]["creationTimestamp"] = ""
    state = {"name": "vllm", "ready": ready, "restartCount": restarts}
    return ServingPod.of(body | {"status": {"containerStatuses": [state]}})


@pytest.fixture
def loaded(monkeypatch):
    """Shows the reader each state of a pod, and returns the files that it then knows of."""
    monkeypatch.setattr(log_reader, "_RETRY_SECONDS", (0, 0))

    async def show(kubelet, *pods):
        reader = log_reader.LogReader(kubelet, lambda *_: None)
        for each in pods:
            reader.with_log("default", each)
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        log = reader.with_log("default", pods[-1]).log
        return log and log.wanted

    return lambda *args: asyncio.run(show(*args))


def test_a_log_is_read_once_when_its_container_is_ready(loaded):
    assert loaded(Kubelet(), pod(ready=False)) is None
    assert loaded(Kubelet(WHOLE), pod(ready=False), pod(), pod(ready=False), pod()) == [H100_FILE]


def test_it_is_read_again_until_the_server_has_started(loaded):
    assert loaded(Kubelet(HTTPError(), WHOLE[:100], WHOLE), pod()) == [H100_FILE]


def test_only_its_start_is_read(loaded):
    assert loaded(Kubelet("x\n" * MAX_BYTES + WHOLE), pod()) == []


def test_a_restarted_container_has_a_new_log(loaded):
    assert loaded(Kubelet(WHOLE, server_log()), pod(), pod(restarts=1)) == []
