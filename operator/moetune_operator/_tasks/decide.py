"""From a task's wishes and Jobs to what should be done and answered. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from moetune._records.result import Result
from moetune._records.task import CHECKPOINT, TuneWork
from moetune_operator._resource.names import Key, Manifest
from moetune_operator._runtime.actions import Action, Agenda, Delete
from moetune_operator._runtime.run_store import SHARED, Stored
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.attempt import Attempt, is_usable, retrying
from moetune_operator._tasks.gpu_queue import Ticket
from moetune_operator._tasks.manifests import Notes, build_job, build_report, owners_among
from moetune_operator._tasks.state import STARTING, SUCCEEDED, Blueprint, TaskState, Wish

# After a Job whose three pods all crashed. Nearly six hours in all, and then it has failed.
_RETRY_MINUTES = (1, 4, 16, 64, 256)
_MAX_NOTED_WISHES = 2000
# Pods are not watched, and their events are the only sign of a quota or a volume.
_POLL_SECONDS = {"Pending": 3, "Blocked": 10, "Running": 20}
START, LOOK_UP = "start a Job", "look up"
SUSPENDED = TaskState("Suspended", "Suspended", "The job is suspended.")


@dataclass(frozen=True)
class Turn:
    granted: bool
    obstacle: TaskState | None = None  # why this pod last did not start, or one like it


@dataclass(frozen=True)
class Observation:
    task: Key
    wishes: Sequence[Wish]
    attempts: Sequence[Attempt]  # the oldest first
    reports: Mapping[str, Mapping[str, str]]  # likewise
    now: datetime
    suffix: str = ""  # random, for a new Job's name
    heard_all: bool = True  # whether every job that might want this task has wished
    contended: bool = False
    # What earlier actions of this reconcile brought.
    faults: Mapping[str, str] = field(default_factory=dict)
    stored: Sequence[Stored] | None = None
    turn: Turn | None = None


@dataclass(frozen=True)
class LookUp(Action):
    scopes: tuple[str, ...]
    request: str


@dataclass(frozen=True)
class AskTurn(Action):
    ticket: Ticket


@dataclass(frozen=True)
class Start(Action):
    report: Manifest
    batch_job: Manifest


@dataclass(frozen=True)
class Join(Action):
    """Note on a Job whom it runs for."""

    name: str
    notes: Notes
    owners: list[Manifest] | None


@dataclass(frozen=True)
class Upload(Action):
    name: str
    notes: Notes
    scope: str
    result: Result


TaskAction = LookUp | AskTurn | Start | Join | Upload | Delete


@dataclass(frozen=True)
class Decision:
    actions: list[TaskAction]
    states: dict[str, TaskState]  # by wish
    queued: bool
    again_in: float | None  # seconds


def decide(seen: Observation, settings: Settings) -> Decision:
    return _Decider(seen, settings).decide()


class _Decider:
    def __init__(self, seen: Observation, settings: Settings) -> None:
        self._seen, self._settings = seen, settings
        self._agenda = Agenda[TaskAction](seen.faults)
        self._asking = [wish for wish in seen.wishes if wish.blueprint]
        self._lanes = {wish.blueprint.lane for wish in seen.wishes if wish.blueprint}
        self._wanted = {wish.keeps for wish in seen.wishes if wish.keeps}  # names of Jobs
        self._delays: list[float] = []
        self._queued = False

    def decide(self) -> Decision:
        self._upload()
        live = self._live()
        states, waiting = {}, []
        for wish in self._asking:
            if state := self._answer(wish, live):
                states[wish.id] = state
            else:
                waiting.append(wish)
        if live:
            self._join(live, [w for w in self._asking if states[w.id].job == live.name])
        self._clean_up(live, keep_checkpoint=bool(waiting) or SUSPENDED in states.values())
        # Not while a Job is being deleted, whose turn must end first.
        if waiting and all(attempt.is_over for attempt in self._seen.attempts):
            states |= self._obtain(waiting)
        delay = min(self._delays, default=None)
        return Decision(self._agenda.actions, states, self._queued, delay)

    def _upload(self) -> None:
        namespace = self._seen.task[0]
        for attempt in self._seen.attempts if self._settings.s3.bucket else ():
            name, notes = attempt.name, attempt.notes
            if attempt.state.result and notes.request and not notes.address:
                # Only here can no tenant have written the Job, its notes or its report.
                shared = notes.shared and namespace == self._settings.namespace
                scope = SHARED if shared else namespace
                self._agenda.attempt(
                    Upload(f"upload {name}", name, notes, scope, attempt.state.result)
                )
                self._wanted.add(name)

    def _live(self) -> Attempt | None:
        """The Job that is under way, unless it should make way."""
        live = next((attempt for attempt in self._seen.attempts if not attempt.is_over), None)
        if live is None:
            return None
        self._delays.append(_POLL_SECONDS.get(live.state.phase, 3))
        gone = self._is_in_vain(live) and self._delete("Job", live.name) is None
        return None if gone else live

    def _is_in_vain(self, live: Attempt) -> bool:
        if live.name not in self._seen.reports:
            return True
        if live.stuck_since is None:
            return False
        waited = (self._seen.now - live.stuck_since).total_seconds()
        in_the_way = self._seen.contended and live.notes.gpus > 0
        return self._is_outdated(live) or (in_the_way and waited > self._settings.patience_seconds)

    def _is_outdated(self, attempt: Attempt) -> bool:
        """Its pod is not what would be made now, as after the chart's values were mended."""
        return self._seen.heard_all and bool(self._lanes) and attempt.notes.lane not in self._lanes

    def _answer(self, wish: Wish, live: Attempt | None) -> TaskState | None:
        """None if no Job that exists will do."""
        # One whose report was deleted has nothing to tell.
        over = [a for a in self._seen.attempts[::-1] if a.is_over and a.name in self._seen.reports]
        own = next((attempt for attempt in over if wish.id in attempt.notes.wishes), None)
        if own and own.state.phase == "Succeeded":
            return self._state_of(own)
        if wish.paused:
            return SUSPENDED
        if wish.takes_old and (old := next(filter(_is_reusable, over), None)):
            return replace(self._state_of(old), reused=True)
        if live:
            return self._state_of(live)
        if own is None or self._is_outdated(own):
            return None
        if own.crashed_at is None or own.notes.tries > len(_RETRY_MINUTES):
            return self._state_of(own)
        due = own.crashed_at + timedelta(minutes=_RETRY_MINUTES[own.notes.tries - 1])
        if due <= self._seen.now:
            self._wanted.add(own.name)  # Until the next one starts, it has the count of tries.
            return None
        self._delays.append((due - self._seen.now).total_seconds())
        return replace(retrying(self._state_of(own).message), job=own.name)

    def _state_of(self, attempt: Attempt) -> TaskState:
        self._wanted.add(attempt.name)
        return replace(attempt.state, address=attempt.notes.address)

    def _join(self, live: Attempt, wishes: Sequence[Wish]) -> None:
        noted = dict.fromkeys([*live.notes.wishes, *(wish.id for wish in wishes)])
        owners = owners_among(wishes)
        new_owners = owners and self._seen.heard_all and _uids(owners) != _uids(live.owners)
        if new_owners or len(live.notes.wishes) < len(noted) <= _MAX_NOTED_WISHES:
            notes = live.notes.model_copy(update={"wishes": tuple(noted)[:_MAX_NOTED_WISHES]})
            key = f"join {live.name}"
            self._agenda.attempt(Join(key, live.name, notes, owners if new_owners else None))

    def _obtain(self, wishes: Sequence[Wish]) -> dict[str, TaskState]:
        """From the bucket, or else from a new Job."""
        blueprint = wishes[0].blueprint
        assert blueprint is not None
        states = {}
        if scopes := next((wish.scopes for wish in wishes if wish.takes_old), ()):
            look_up = LookUp(LOOK_UP, scopes, blueprint.request)
            # A bucket that fails is no reason to wait.
            if self._seen.stored is None and not self._agenda.attempt(look_up):
                return {}
            if found := _first_usable(self._seen.stored or (), blueprint):
                states = {wish.id: found for wish in wishes if wish.takes_old}
        if rest := [wish for wish in wishes if wish.id not in states]:
            states |= dict.fromkeys((wish.id for wish in rest), self._start(rest, blueprint))
        return states

    def _start(self, wishes: Sequence[Wish], blueprint: Blueprint) -> TaskState:
        seen = self._seen
        if fault := seen.faults.get(START):
            return TaskState("Blocked", "JobRefused", f"Cannot create the Job: {fault}")
        if blueprint.gpus and not (seen.turn and seen.turn.granted):
            self._queued = True
            if seen.turn is None:
                ticket = Ticket(wishes[0].job[0], blueprint.gpus, (seen.task[0], blueprint.lane))
                self._agenda.attempt(AskTurn("ask for a turn", ticket))
            elif seen.turn.obstacle:
                return replace(seen.turn.obstacle, job=None)
            cap = self._settings.max_gpus
            return TaskState("Pending", "Queued", f"Waiting its turn: {cap} GPUs tune at once.")
        names = {wish.id for wish in wishes}
        earlier = (each.notes.tries for each in seen.attempts if names <= set(each.notes.wishes))
        batch_job = build_job(wishes, blueprint, seen.suffix, min(max(earlier, default=0) + 1, 100))
        report = build_report(batch_job, self._checkpoint()[1])
        self._agenda.attempt(Start(START, report, batch_job))
        return STARTING

    def _checkpoint(self) -> tuple[str, str]:
        """The newest one, with the name of its report."""
        saved = ((name, data.get(CHECKPOINT, "")) for name, data in self._seen.reports.items())
        return [("", ""), *(each for each in saved if each[1])][-1]

    def _clean_up(self, live: Attempt | None, *, keep_checkpoint: bool) -> None:
        jobs = {attempt.name for attempt in self._seen.attempts}
        kept = self._wanted & jobs | ({self._checkpoint()[0]} if keep_checkpoint else set())
        unwanted = [("Job", name) for name in sorted(jobs - self._wanted)]
        # A report outlives its Job by one pass, so that no pod is left without one.
        unwanted += [("ConfigMap", name) for name in self._seen.reports if name not in kept | jobs]
        for kind, name in unwanted:
            if self._seen.heard_all:
                self._delete(kind, name)
            else:
                self._delays.append(2)

    def _delete(self, kind: str, name: str) -> str | None:
        return self._agenda.attempt(Delete(f"delete {kind} {name}", kind, name))


def _is_reusable(attempt: Attempt) -> bool:
    result = attempt.state.result
    return attempt.state.phase == "Succeeded" and not (result and result.warnings)


def _first_usable(stored: Sequence[Stored], blueprint: Blueprint) -> TaskState | None:
    work = blueprint.work
    for each in stored:
        if isinstance(work, TuneWork) and is_usable(each.result, work):
            return replace(SUCCEEDED, result=each.result, address=each.address, reused=True)
    return None


def _uids(owners: Sequence[Manifest]) -> set[str]:
    return {owner["uid"] for owner in owners}
