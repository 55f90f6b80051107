"""Decides which of a job's workloads restart, and what follows if one fails.

A restart is written to the status first, and begins only in a later reconcile.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from moetune._base.schema import digest
from moetune_operator._injection.inject import parse_files
from moetune_operator._jobs.actions import Claim, JobAction, Observation
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.publish.pod_files import PodFiles
from moetune_operator._jobs.rollout import template
from moetune_operator._jobs.rollout.checks import Checks, Subject, UndecidedError
from moetune_operator._jobs.rollout.restart import Progress, Step, begin
from moetune_operator._resource.spec import Spec
from moetune_operator._resource.status import Restart, RolloutStatus, Waiting
from moetune_operator._runtime.actions import ActionPlan, one_line

ITS_TURN = "It waits for other workloads to restart."
_ONLY_ONCE = "It was restarted for these files, which is done only once."
_NEEDS_ROOM = "Its last restart found no GPU for a new pod. It waits for a spare one."
_NO_ROOM = "/no-room"  # after a mark in `restarted`
_MAX_WAITING, _MAX_RESTARTED, _MAX_WITHDRAWN = 32, 256, 512
_STOPPED = (
    "{}. What changed is withdrawn, and nothing more is restarted. "
    "To try again, change retune, pin, apply or rollout."
)


def carried_over(before: RolloutStatus | None, spec: Spec) -> RolloutStatus:
    """Return the last status, without a stop that the user has since answered."""
    state = before or RolloutStatus()
    if state.settings in (None, _settings(spec)):
        return state
    return state.model_copy(update={"stopped": None, "withdrawn": (), "settings": None})


def _settings(spec: Spec) -> str:
    fields = {"apply", "rollout", "pin", "retune"}
    return digest(spec.model_dump(include=fields, exclude_defaults=True), length=12)


class Rollout:
    def __init__(
        self, seen: Observation, plan: ActionPlan[JobAction], spec: Spec, files: PodFiles
    ) -> None:
        self._seen, self._spec, self._files = seen, spec, files
        self._state = carried_over(seen.job.status.rollout, spec)
        self._checks = Checks(seen, plan, files, spec, self._state.withdrawn)
        if bool(self._state.is_off) == spec.apply.files:
            self._update(restarted={}, is_off=None)
        self._waiting: dict[str, str] = {}
        self._pods: dict[str, list[ServingPod]] = {}
        for pod in seen.serving_pods:
            self._pods.setdefault(pod.owner, []).append(pod)
        self.again_in: float | None = None

    def decide(
        self, *, may_start: bool, unfinished: Mapping[str, set[str]]
    ) -> RolloutStatus | None:
        """`unfinished` names, by image, the devices whose tuning is still under way."""
        state, changed, timers = self._state, self._files.status.files_changed, self._seen.timers
        # New pods get the files only once the webhook has seen the status.
        lag = timers.webhook_lag - self._checks.age(changed) if changed else 0
        if lag > 0 and (may_start or state.restarting):
            self.again_in = lag
            return state if state != RolloutStatus() else None
        going = [entry for each in state.restarting if (entry := self._advance(each, may_start))]
        busy = {each.workload for each in state.restarting}
        if may_start and not self._state.stopped:
            most = self._spec.rollout.max_concurrent - len(going)
            going += self._begin(self._due(busy, unfinished), most)
        for name, pods in self._pods.items():
            with suppress(UndecidedError):
                if (may_start or name in busy) and (why := self._checks.rescue(name, pods)):
                    self._waiting[name] = why
        waiting = (
            Waiting(workload=w, reason=one_line(r)) for w, r in sorted(self._waiting.items())
        )
        self._update(restarting=tuple(going), waiting=tuple(waiting)[:_MAX_WAITING])
        if self._state.restarting != state.restarting:
            self.again_in = 0
        elif going or set(self._waiting.values()) - {ITS_TURN}:
            self.again_in = timers.restart_poll if going else timers.restart_retry
        return self._state if self._state != RolloutStatus() else None

    def _advance(self, entry: Restart, may_start: bool) -> Restart | None:
        name = entry.workload
        subject = self._checks.subject(name, self._pods.get(name, []))
        progress = Progress(entry, subject, self._checks)
        step = Step(entry)
        with suppress(UndecidedError):
            step = progress.step(may_act=may_start and not self._state.stopped)
        if step.is_done:
            marks = {w: mark for w, mark in self._state.restarted.items() if w != name}
            kept = sorted(marks, key=self._pods.__contains__)[1 - _MAX_RESTARTED :]
            mark = template.mark_of(parse_files(entry.files)) + _NO_ROOM * step.needs_room
            is_off = None if self._spec.apply.files else True
            self._update(restarted={w: marks[w] for w in kept} | {name: mark}, is_off=is_off)
        if step.waits_for:
            self._waiting[name] = step.waits_for
        if step.failure and step.withdraws:
            withdrawn = tuple(sorted({*self._state.withdrawn, *step.withdraws}))[:_MAX_WITHDRAWN]
            stopped, settings = one_line(_STOPPED.format(step.failure)), _settings(self._spec)
            self._update(stopped=stopped, withdrawn=withdrawn, settings=settings)
        return step.entry

    def _due(self, busy: Collection[str], unfinished: Mapping[str, set[str]]) -> list[Subject]:
        due = []
        for name, pods in sorted(self._pods.items()):
            # Wait for every GPU type that its pods are on, so that it is restarted only once.
            is_tuning = self._spec.apply.files and any(
                (self._files.devices_of(pod) or devices) & devices
                for pod in pods
                for image, devices in unfinished.items()
                if pod.runs(image) or (image == self._spec.engine.image and not self._spec.server)
            )
            if name in busy or is_tuning or not (subject := self._checks.subject(name, pods)).stale:
                continue
            last, mark = self._state.restarted.get(name), template.mark_of(subject.files)
            if last == mark:
                self._waiting[name] = _ONLY_ONCE
            elif last == mark + _NO_ROOM and self._checks.lacks_spare(subject):
                self._waiting[name] = _NEEDS_ROOM
            elif why := self._checks.why_never(subject, self._spec.rollout.method):
                self._waiting[name] = why
            else:
                due.append(subject)
        return due

    def _begin(self, due: Sequence[Subject], most: int) -> list[Restart]:
        method, free = self._spec.rollout.method, min(self._seen.free_restarts, most)
        self._waiting |= dict.fromkeys((each.name for each in due), ITS_TURN)
        # All are checked together, so that those which cannot restart hold up no others.
        fit, is_decided = [], True
        for subject in due[: _MAX_WAITING * 4] if free > 0 else ():
            try:
                why = self._checks.why_not_now(subject, method) or self._why_no_patch(subject)
            except UndecidedError:
                is_decided = False
                continue
            self._waiting[subject.name] = why or ITS_TURN
            fit += [] if why else [subject]
        begun = []
        for subject in fit[:free] if is_decided else ():
            with suppress(UndecidedError):
                if self._checks.do(Claim(f"take a turn for {subject.name}", subject.name)) is None:
                    body = self._checks.body(subject)
                    assert not isinstance(body, str)
                    begun.append(begin(subject, body, self._checks))
                    del self._waiting[subject.name]
        return begun

    def _why_no_patch(self, subject: Subject) -> str | None:
        body = self._checks.body(subject)
        if self._spec.rollout.method != "Template" or not isinstance(body, dict):
            return None
        patch = template.restart_patch(body, subject.files, "", subject.stale)
        return None if patch else "Its template is no longer that of its pods."

    def _update(self, **fields: object) -> None:
        self._state = self._state.model_copy(update=fields)
