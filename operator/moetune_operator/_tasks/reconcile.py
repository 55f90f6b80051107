"""Observe, decide, apply: one task at a time."""

import secrets
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune._base.errors import MoetuneError
from moetune_operator._kube.client import Api, refusal
from moetune_operator._kube.name_index import Directory
from moetune_operator._resource.names import TASK_LABEL, Key, Manifest
from moetune_operator._runtime import metrics
from moetune_operator._runtime.actions import Delete, carry_out
from moetune_operator._runtime.run_store import Archive, Stored
from moetune_operator._runtime.settings import Settings
from moetune_operator._runtime.work_queue import Outcome
from moetune_operator._tasks.attempt import Attempt, live_pod, needs_events, read_attempt
from moetune_operator._tasks.decide import (
    LOOK_UP,
    START,
    AskTurn,
    Decision,
    Join,
    LookUp,
    Observation,
    Start,
    TaskAction,
    Turn,
    Upload,
    decide,
)
from moetune_operator._tasks.gpu_queue import Ticket, Turns
from moetune_operator._tasks.manifests import build_access, task_of
from moetune_operator._tasks.requests import Board
from moetune_operator._tasks.state import TaskState

_PASSES = 10  # Making way, looking up, asking for a turn, starting and cleaning up take seven.
_MAX_REST_SECONDS = 60


@dataclass
class _Memory:
    """Only for messages and pace, so a restart may lose it."""

    obstacle: TaskState | None = None  # at its last turn, to go on saying while it waits again
    bucket_fault: str = ""
    # A refused start leaves a report behind, whose event would bring the next try at once.
    start_fault: str = ""
    rest: float = 1
    rests_until: float = 0

    def note_refusal(self, fault: str) -> None:
        self.start_fault, self.rest = fault, min(2 * self.rest, _MAX_REST_SECONDS)
        self.rests_until = time.monotonic() + self.rest


class TaskReconciler:
    def __init__(
        self,
        api: Api,
        directory: Directory,
        archive: Archive,
        board: Board,
        turns: Turns,
        settings: Settings,
    ) -> None:
        self._api, self._archive, self._settings = api, archive, settings
        self._directory, self._board, self._turns = directory, board, turns
        self._memories: dict[Key, _Memory] = {}

    def reconcile(self, task: Key) -> Outcome:
        memory = self._memories.setdefault(task, _Memory())
        resting = time.monotonic() < memory.rests_until
        faults = {START: memory.start_fault} if resting else {}
        seen = self._observe(task)
        stored: list[Stored] | None = None
        turn: Turn | None = None

        def apply(action: TaskAction) -> None:
            nonlocal stored, turn
            if isinstance(action, LookUp):
                stored = self._archive.find(action.scopes, action.request)
                memory.bucket_fault = ""
            elif isinstance(action, AskTurn):
                granted = self._turns.ask(task, action.ticket)
                obstacle = self._turns.obstacle(action.ticket.lane) or memory.obstacle
                turn = Turn(granted, obstacle)
            else:
                self._change(task[0], action)

        for _ in range(_PASSES):
            decision = decide(
                replace(seen, faults=faults, stored=stored, turn=turn), self._settings
            )
            if not decision.actions:
                if START in faults and not resting:
                    memory.note_refusal(faults[START])
                memory.bucket_fault = faults.get(LOOK_UP, memory.bucket_fault)
                self._conclude(task, decision)
                rest = START in faults and memory.rests_until - time.monotonic()
                return Outcome(faults.keys() <= {START}, rest or decision.again_in)
            for action in decision.actions:
                carry_out(action, apply, task, faults)
            if not all(isinstance(action, LookUp | AskTurn) for action in decision.actions):
                seen = self._observe(task)
        return Outcome(done=False)

    def _observe(self, task: Key) -> Observation:
        namespace, key = task
        heard_all = self._board.has_heard_all(
            None if namespace == self._settings.namespace else namespace
        )
        wishes, label = self._board.wishes(task), f"{TASK_LABEL}={key}"
        # Jobs first: once one is seen complete, its report is too.
        jobs = self._directory.of_task("Job", task)
        reports = {
            body["metadata"]["name"]: body.get("data", {})
            for body in self._directory.of_task("ConfigMap", task)
            if task_of(body["metadata"]["name"]) == key
        }
        # They are looked at again and again, so any version will do.
        pods = self._api.select("Pod", namespace, label, cached="0") if jobs else []
        attempts = [self._attempt(job, pods, reports) for job in jobs]
        ticket = None
        if live := next((each for each in attempts if not each.is_over and each.notes.gpus), None):
            tenant = wishes[0].job[0] if wishes else namespace
            obstacle = live.state if live.state.phase == "Blocked" and live.stuck_since else None
            ticket = Ticket(tenant, live.notes.gpus, (namespace, live.notes.lane), obstacle)
            self._memories[task].obstacle = obstacle
        self._turns.hold(task, ticket)
        now, suffix, contended = datetime.now(UTC), secrets.token_hex(3), self._turns.is_contended()
        return Observation(task, wishes, attempts, reports, now, suffix, heard_all, contended)

    def _attempt(self, job: Manifest, pods: list[Manifest], reports: Manifest) -> Attempt:
        metadata = job["metadata"]
        own = [pod for pod in pods if pod["metadata"]["labels"].get("job-name") == metadata["name"]]
        events = []
        if needs_events(job, pod := live_pod(own), datetime.now(UTC)):
            about = f"involvedObject.uid={(pod or job)['metadata']['uid']}"
            events = self._api.select("Event", metadata["namespace"], "", about)
        return read_attempt(job, own, events, reports.get(metadata["name"], {}))

    def _change(self, namespace: str, action: Start | Join | Upload | Delete) -> None:
        match action:
            case Start(report=report, batch_job=batch_job):
                self._start(report, batch_job)
            case Join(name=name, notes=notes, owners=owners):
                owned = {"ownerReferences": owners} if owners else {}
                if owned:
                    self._api.patch("ConfigMap", namespace, name, {"metadata": owned})
                metadata = owned | {"annotations": notes.annotations}
                self._api.patch("Job", namespace, name, {"metadata": metadata})
            case Upload(name=name, notes=notes, scope=scope, result=result):
                address = self._archive.put(scope, notes.request, result)
                annotations = notes.model_copy(update={"address": address}).annotations
                self._api.patch("Job", namespace, name, {"metadata": {"annotations": annotations}})
            case Delete(kind=kind, name=name):
                self._api.delete(kind, namespace, name)

    def _start(self, report: Manifest, batch_job: Manifest) -> None:
        self._directory.note(report)
        self._directory.note(batch_job)
        try:
            if (created := self._api.create(report)) is None:
                raise MoetuneError("its name is taken.")
            for manifest in [*build_access(created), batch_job]:
                self._api.create(manifest)
        except DynamicApiError as error:
            # Without the name, which is new at each try and would make each a new status.
            name = f' "{report["metadata"]["name"]}"'
            raise MoetuneError(refusal(error).replace(name, "")) from None
        metrics.JOBS_STARTED.inc()

    def _conclude(self, task: Key, decision: Decision) -> None:
        states, memory = decision.states, self._memories[task]
        for name, state in states.items():
            if state.reason == "JobRefused":
                memory.obstacle = state
            if state.phase in ("Pending", "Running") and not state.note:
                states[name] = replace(state, note=memory.bucket_fault)
        if not decision.queued:
            self._turns.leave(task)
        if all(state.phase in ("Succeeded", "Failed") for state in states.values()):
            del self._memories[task]
        self._board.answer(task, states)
