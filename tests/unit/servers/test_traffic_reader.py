"""Reading servers' /metrics pages, from real HTTP servers on loopback."""

import asyncio

import pytest
from aiohttp import web

from moetune_operator._controller.traffic_reader import TrafficReader, read_steps
from moetune_operator._jobs.observe.serving_pods import ServingPod
from tests.samples import metrics_page
from tests.tenant import serving_pod


def pod_at(port):
    pod = serving_pod(args=["acme/moe", "--port", str(port)])
    pod["metadata"]["creationTimestamp"] = ""
    status = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
    return ServingPod.of(pod | {"status": status})


def with_server(work, **response):
    async def main():
        async def answer(request):
            paths.append(request.path)
            return web.Response(**response)

        runner = web.ServerRunner(web.Server(answer))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            return await work(pod_at(runner.addresses[0][1]))
        finally:
            await runner.cleanup()

    paths = []
    result = asyncio.run(main())
    assert set(paths) == {"/metrics"}
    return result


def test_the_pods_that_answer_are_added_up_and_their_job_is_woken():
    async def work(pod):
        woken = asyncio.Queue()
        reader, pods = TrafficReader(woken.put_nowait), [pod, pod_at(1), pod]
        assert reader.of_job(("team", "qwen3"), pods) is None
        return reader.of_job(await asyncio.wait_for(woken.get(), 30), pods)

    steps = with_server(work, text=metrics_page({1: 400, 2000: 100}))
    assert {n: round(count) for n, count in steps.items() if count} == {1: 800, 1722: 200}


@pytest.mark.parametrize(
    ("response", "why"),
    [
        ({"status": 302, "headers": {"Location": "/elsewhere"}}, "the status 302"),
        ({"text": "a secret"}, "it has no vllm:iteration_tokens_total"),
        ({"body": b"#" * 3_000_000}, "larger than 2 MiB"),
        ({"text": metrics_page({1: 5})}, "fewer than 1,000 steps"),
    ],
)
def test_a_useless_answer_gives_a_reason(response, why):
    assert why in with_server(lambda pod: read_steps([pod]), **response)


def test_a_server_that_cannot_be_reached_gives_a_reason():
    assert "cannot be reached" in asyncio.run(read_steps([pod_at(1)]))
    assert "--port cannot be told" in asyncio.run(read_steps([pod_at("$(PORT)")]))
