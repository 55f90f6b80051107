"""Reads in the background how many tokens the steps of a job's servers have."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import aiohttp

from moetune._base.errors import summary
from moetune._formats.arguments import Role
from moetune._formats.engines import EngineName
from moetune._planning.server_args import ServerArgs
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.observe.traffic import Reading
from moetune_operator._resource.names import Key

_EVERY_SECONDS, _FIRST_RETRY_SECONDS, _TIMEOUT_SECONDS = 600, 5, 5
_MAX_PODS, _MAX_MIB, _AT_ONCE = 8, 2, 4
_MIN_STEPS = 1000  # Fewer are a health check's or a warm-up's.


@dataclass
class _Watch:
    pods: Sequence[ServingPod]
    reading: Reading = None
    task: asyncio.Task[None] | None = None


class TrafficReader:
    """All methods run in the event loop."""

    def __init__(self, changed: Callable[[Key], None]) -> None:
        self._changed, self._slots = changed, asyncio.Semaphore(_AT_ONCE)
        self._watches: dict[Key, _Watch] = {}

    def of_job(self, job: Key, pods: Sequence[ServingPod]) -> Reading:
        """Return the last reading, and keep reading these pods."""
        servers = [pod for pod in pods if pod.is_ready and pod.address and pod.leader is None]
        watch = self._watches.get(job)
        if watch is None or (servers and not watch.pods):
            self.forget(job)
            watch = self._watches[job] = _Watch(servers)
            watch.task = asyncio.create_task(self._keep_reading(job, watch))
        watch.pods = sorted(servers, key=lambda pod: pod.created)[:_MAX_PODS]
        return watch.reading

    def forget(self, job: Key) -> None:
        if (watch := self._watches.pop(job, None)) and watch.task:
            watch.task.cancel()

    async def _keep_reading(self, job: Key, watch: _Watch) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            async with self._slots:
                reading = await read_steps(watch.pods)
            if reading != watch.reading:
                watch.reading = reading
                self._changed(job)
            await asyncio.sleep(delay if isinstance(reading, str) else _EVERY_SECONDS)
            delay = min(2 * delay, _EVERY_SECONDS)


async def read_steps(pods: Sequence[ServingPod]) -> dict[int, float] | str:
    """Return the steps of the pods that answer, by bucket, or else why there are none."""
    total, why = Counter[int](), "no pod is ready"
    timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout, auto_decompress=False) as session:
        for pod in pods:
            try:
                args = pod.serving.server.args or ServerArgs(EngineName.VLLM, is_complete=False)
                total.update(args.steps_in(await _page(session, pod, args)))
                why = f"they have run fewer than {_MIN_STEPS:,} steps"
            except (aiohttp.ClientError, TimeoutError) as error:
                # Only the kind of error, since its text may quote the server's answer.
                kind = summary(error).partition(":")[0]
                why = f"the /metrics page of {pod.name} cannot be reached ({kind})"
            except ValueError as error:
                why = f"the /metrics page of {pod.name} is of no use, as {error}"
    return dict(sorted(total.items())) if total.total() >= _MIN_STEPS else why


async def _page(session: aiohttp.ClientSession, pod: ServingPod, args: ServerArgs) -> str:
    port = args.number(Role.PORT, 0)
    if not (port and port < 2**16):
        raise ValueError("its --port cannot be told")
    host = f"[{pod.address}]" if ":" in pod.address else pod.address
    url, plain = f"http://{host}:{port}/metrics", {"Accept-Encoding": "identity"}
    # A redirect would let a tenant send the controller anywhere.
    async with session.get(url, headers=plain, allow_redirects=False) as response:
        if response.status != 200:
            raise ValueError(f"it answers with the status {response.status}")
        page = bytearray()
        async for chunk in response.content.iter_any():
            page += chunk
            if len(page) > _MAX_MIB * 2**20:
                raise ValueError(f"it is larger than {_MAX_MIB} MiB")
    return page.decode(errors="replace")
