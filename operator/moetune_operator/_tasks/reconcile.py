"""Reconciles one task: observes it, decides, and applies the writes until none is left."""

import time
from dataclasses import replace

from moetune_operator._resource.names import Key
from moetune_operator._runtime.actions import PENDING, ActionPlan
from moetune_operator._runtime.work_queue import ReconcileResult
from moetune_operator._tasks.client import TaskClient
from moetune_operator._tasks.decide import LOOK_UP, START, Decision
from moetune_operator._tasks.services import Services

_PASSES = 10  # Cancelling, starting and cleaning up take far fewer.


class TaskReconciler:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._clients: dict[Key, TaskClient] = {}  # of the tasks that have not ended

    def reconcile(self, task: Key) -> ReconcileResult:
        client = self._clients.setdefault(task, TaskClient(task, self._services))
        plan = ActionPlan(task)
        if is_backing_off := time.monotonic() < client.retry_at:
            plan.errors[START] = client.start_error
        for _ in range(_PASSES):
            decision = Decision(client, client.observe(), plan)
            if not plan.writes:
                errors = {key: error for key, error in plan.errors.items() if error != PENDING}
                if START in errors and not is_backing_off:
                    client.note_refusal(errors[START])
                client.bucket_error = errors.get(LOOK_UP, client.bucket_error)
                self._conclude(client, decision)
                again_in = min(decision.delays, default=None)
                again_in = client.retry_at - time.monotonic() if START in errors else again_in
                return ReconcileResult(errors.keys() <= {START}, again_in)
            plan.apply()
        return ReconcileResult(done=False)

    def _conclude(self, client: TaskClient, decision: Decision) -> None:
        states = decision.states
        for name, state in states.items():
            if state.reason == "JobRefused":
                client.blocker = state
            if state.phase in ("Pending", "Running") and not state.note:
                states[name] = replace(state, note=client.bucket_error)
        if not decision.is_queued:
            self._services.gpu_queue.leave(client.task)
            client.stored.clear()
        if all(state.phase in ("Succeeded", "Failed") for state in states.values()):
            del self._clients[client.task]
        self._services.requests.answer(client.task, states)
