"""Decides which of a job's workloads restart, and what follows if one fails.

A restart is written to the status first, and begins only in a later reconcile.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress

from moetune_operator._injection.inject import parse_files
from moetune_operator._jobs.client import ITS_TURN
from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.publish.pod_files import PodFiles
from moetune_operator._jobs.publish.setups import Setups
from moetune_operator._jobs.rollout import template
from moetune_operator._jobs.rollout.checks import Checks, Subject, UndecidedError
from moetune_operator._jobs.rollout.restart import Progress, Step, begin
from moetune_operator._jobs.tune.outcomes import Outcomes
from moetune_operator._resource.names import is_plugin_key
from moetune_operator._resource.status import Restart, RolloutStatus, Waiting
from moetune_operator._runtime.actions import one_line
from moetune_operator._tasks.state import TaskState

_ONLY_ONCE = "It was restarted for these files, which is done only once."
_NEEDS_ROOM = "Its last restart found no GPU for a new pod. It waits for a spare one."
_NO_ROOM = "/no-room"  # after a mark in `restarted`
_MAX_WAITING, _MAX_RESTARTED, _MAX_WITHDRAWN = 32, 256, 512
_DISABLED = "The chart has rollout.enabled off, so rollout.policy cannot be OnChange."
_STOPPED = "{}. What changed is withdrawn. To try again, {}set a new retune."


class Rollout:
    def __init__(self, draft: Draft, outcomes: Outcomes, setups: Setups, files: PodFiles) -> None:
        self._draft, self._seen, self._spec = draft, draft.seen, draft.spec
        self._outcomes, self._setups, self._files = outcomes, setups, files
        self._state = draft.status.rollout or RolloutStatus()
        self._checks = Checks(draft, files, setups.withdrawals.values())
        if bool(self._state.is_off) == draft.spec.apply.files:
            self._update(restarted={}, is_off=None)
        self._waiting: dict[str, str] = {}
        self._pods: dict[str, list[ServingPod]] = {}
        for pod in draft.seen.serving_pods:
            self._pods.setdefault(pod.owner, []).append(pod)
        self.again_in: float | None = None

    def decide(self, blocker: TaskState | None) -> TaskState | None:
        """Fill in the draft, and return what holds the job up."""
        spec, may_restart, cure = self._spec, self._draft.settings.may_restart, self._stop()
        is_wanted = spec.rollout.policy == "OnChange" and not spec.suspend
        # The off switch works whatever else is wrong, as long as new pods get nothing.
        is_off = not (
            spec.apply.files or any(m.files or m.backends for m in self._draft.status.mounts)
        )
        self._restart(may_rescue=is_wanted and may_restart, is_fit=is_off or not blocker)
        self._draft.update(rollout=self._state if self._state != RolloutStatus() else None)
        if why := self._state.stopped:
            return TaskState("Blocked", "RestartFailed", one_line(_STOPPED.format(why, cure)))
        is_disabled = is_wanted and not (may_restart or blocker)
        return TaskState("Blocked", "RestartFailed", _DISABLED) if is_disabled else blocker

    def _stop(self) -> str:
        """Note whether a withdrawal bars what the job would give. Return how to end it."""
        names = {
            name
            for run in self._outcomes.runs
            for setup in run.result.setups
            for name, parts in self._setups.withdrawn(run, setup).items()
            if not all(self._checks.is_off(parse_files(each)) for each in parts)
        }
        if not self._state.withdrawn:
            self._update(stopped=self._setups.withdrawals[min(names)].reason if names else None)
        return f"delete the ConfigMap {min(names)}, or " if names else ""

    def _restart(self, *, may_rescue: bool, is_fit: bool) -> None:
        state, changed = self._state, self._files.status.files_changed
        may_start, timers = may_rescue and is_fit, self._draft.settings.timers
        stuck = {pod.owner: pod for pod in self._seen.serving_pods if pod.health.lacks_plugin}
        # New pods get the files only once the webhook has seen the status.
        lag = timers.webhook_lag - self._checks.age(changed) if changed else 0
        if lag > 0 and (may_rescue or state.restarting or stuck):
            self.again_in = lag
            return
        for name, pod in stuck.items():
            given = pod.files.items() & self._files.choice(pod).files.items()
            tables = ["=".join(each) for each in given if is_plugin_key(each[0])]
            self._withdraw(f"{name} cannot pull the plugin's image", tables)
        going = [entry for each in state.restarting if (entry := self._advance(each, may_start))]
        busy = {each.workload for each in state.restarting}
        if may_start:
            going += self._begin(self._due(busy), self._spec.rollout.max_concurrent - len(going))
        for name, pods in self._pods.items():
            # A pod that waits for the plugin is kept down by moetune alone, whatever the policy.
            due = [pod for pod in pods if may_rescue or name in busy or pod.health.lacks_plugin]
            with suppress(UndecidedError):
                if why := self._checks.rescue(name, due):
                    self._waiting[name] = why
        waiting = (
            Waiting(workload=w, reason=one_line(r)) for w, r in sorted(self._waiting.items())
        )
        self._update(restarting=tuple(going), waiting=tuple(waiting)[:_MAX_WAITING])
        if (self._state.restarting, self._state.withdrawn) != (state.restarting, state.withdrawn):
            self.again_in = 0
        elif going or set(self._waiting.values()) - {ITS_TURN}:
            self.again_in = timers.restart_poll if going else timers.restart_retry

    def _withdraw(self, why: str, parts: Collection[str]) -> None:
        if parts:
            withdrawn = tuple(sorted({*self._state.withdrawn, *parts}))[:_MAX_WITHDRAWN]
            self._update(stopped=one_line(why), withdrawn=withdrawn)

    def _may_restart(self, subject: Subject) -> bool:
        """After a failure, a workload is restarted only to take out what is switched off."""
        return not self._state.stopped or any(self._checks.is_off(p.files) for p in subject.stale)

    def _advance(self, entry: Restart, may_start: bool) -> Restart | None:
        name = entry.workload
        subject = self._checks.subject(name, self._pods.get(name, []))
        progress = Progress(entry, subject, self._checks)
        step = Step(entry)
        with suppress(UndecidedError):
            step = progress.step(may_act=may_start and self._may_restart(subject))
        if step.is_done:
            marks = {w: mark for w, mark in self._state.restarted.items() if w != name}
            kept = sorted(marks, key=self._pods.__contains__)[1 - _MAX_RESTARTED :]
            mark = template.mark_of(parse_files(entry.files)) + _NO_ROOM * step.needs_room
            is_off = None if self._spec.apply.files else True
            self._update(restarted={w: marks[w] for w in kept} | {name: mark}, is_off=is_off)
        if step.waits_for:
            self._waiting[name] = step.waits_for
        self._withdraw(step.failure, step.withdraws)
        return step.entry

    def _due(self, busy: Collection[str]) -> list[Subject]:
        by_image = {self._spec.engine.image: self._outcomes.current, **self._outcomes.ahead}
        unfinished = {
            image: {o.name for o in own if not (o.run or o.state.phase in ("Failed", "Succeeded"))}
            for image, own in by_image.items()
        }
        due = []
        for name, pods in sorted(self._pods.items()):
            # Wait for every GPU type that its pods are on, so that it is restarted only once.
            is_tuning = self._spec.apply.files and any(
                (self._files.devices_of(pod) or devices) & devices
                for pod in pods
                for image, devices in unfinished.items()
                if pod.runs(image) or (image == self._spec.engine.image and not self._spec.server)
            )
            subject = self._checks.subject(name, pods)
            if name in busy or is_tuning or not (subject.stale and self._may_restart(subject)):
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
        client, method = self._draft.client, self._spec.rollout.method
        free, fit = min(client.free_restarts, most), []
        self._waiting |= dict.fromkeys((each.name for each in due), ITS_TURN)
        # All are checked together, so that those which cannot restart hold up no others.
        for subject in due[: _MAX_WAITING * 4] if free > 0 else ():
            why = self._checks.why_not_now(subject, method) or self._why_no_patch(subject)
            self._waiting[subject.name] = why or ITS_TURN
            fit += [] if why else [subject]
        begun = []
        for subject in fit[:free]:
            if not client.plan.ask(f"take a turn for {subject.name}", client.claim, subject.name):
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
