import asyncio

from moetune_operator._runtime.work_queue import ReconcileResult, WorkQueue

KEY = ("default", "qwen3")


async def drained(queue):
    await asyncio.gather(*(task for _, task in queue._active.values()))


def test_events_during_a_reconcile_cause_one_more_after_it():
    log = []

    async def main():
        async def work(key):
            log.append("start")
            for _ in range(5 if len(log) == 1 else 0):
                queue.add(key)
                await asyncio.sleep(0)
            log.append("end")
            return ReconcileResult()

        queue = WorkQueue("job", work)
        queue.add(KEY)
        await drained(queue)

    asyncio.run(main())
    assert log == ["start", "end"] * 2


def test_failures_are_tried_again_until_they_pass():
    outcomes = [ReconcileResult(), ReconcileResult(done=False), ConnectionError()]

    async def work(key):
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    async def main():
        queue = WorkQueue("job", work, max_delay=0.01)
        queue.add(KEY)
        await drained(queue)

    asyncio.run(main())
    assert outcomes == []
