"""Decides a job's writes, task requests and status from what is observed. It makes no write.

No state is kept between reconciles, so the operator can be stopped at any point. Each write changes
what is observed next. The status is final once no write is left and every request is answered.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from moetune._base.schema import explain
from moetune_operator._jobs.client import JobClient
from moetune_operator._jobs.draft import Draft, Observation
from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.publish.allowed import find_setups
from moetune_operator._jobs.publish.decide import publish
from moetune_operator._jobs.publish.pod_files import PodFiles
from moetune_operator._jobs.publish.setups import Setups
from moetune_operator._jobs.report.device_status import next_images
from moetune_operator._jobs.report.server_states import note_servers
from moetune_operator._jobs.report.status import summarise, with_effective
from moetune_operator._jobs.rollout.decide import Rollout
from moetune_operator._jobs.tune.follow import UNKNOWN_SERVER, find_target
from moetune_operator._jobs.tune.outcomes import find_outcomes
from moetune_operator._jobs.tune.plans import Plans
from moetune_operator._resource.spec import Spec
from moetune_operator._resource.status import Status
from moetune_operator._runtime.actions import one_line
from moetune_operator._tasks.state import TaskRequest, TaskState


@dataclass(frozen=True)
class Decision:
    task_requests: list[TaskRequest]
    status: Status | None  # None until every task request is answered
    again_in: float | None = None  # seconds
    pod_setups: Mapping[str, str] = field(default_factory=dict)  # names, by those of their pods


def decide(client: JobClient, seen: Observation) -> Decision:
    job, writes = client.job, client.plan.writes
    try:
        draft = Draft(client, seen, Spec.model_validate(job.raw_spec))
    except ValidationError as error:
        problem = TaskState("Failed", "InvalidSpec", one_line(f"spec.{explain(error)}"))
        return Decision([], summarise(job, problem, [], seen.now))
    (target, blocker), requests = find_target(draft), draft.requests
    plans = Plans(target, requests)
    plan = blocker or plans.of_job()
    outcomes = find_outcomes(draft, target, plan)
    setups, blocker = find_setups(draft), outcomes.blocker
    # Publishing waits, since a run that is about to be saved may replace a deleted record whose
    # files are being served.
    may_publish = not writes and requests.is_answered
    served = publish(draft, target, outcomes, setups) if may_publish else ()
    if isinstance(served, TaskState):
        blocker = served
        served = ()
    files = PodFiles(draft, outcomes.devices, served, setups)
    # Also without a status, since the requests for the servers' models must stand.
    current = {each.run.id for each in outcomes.current if each.run}
    note_servers(draft, files, plans, () if isinstance(plan, TaskState) else plan.shapes, current)
    if writes or not (may_publish and requests.is_answered):
        return Decision(requests.all, None)
    rollout = Rollout(draft, outcomes, setups, files)
    blocker, waits = rollout.decide(blocker), [rollout.again_in]
    if draft.status.plugin_refused or any(each.plugin for each in draft.status.mounts):
        waits.append(draft.settings.timers.admission)
    again_in = min((each for each in waits if each is not None), default=None)
    given = {pod.name: gain.setup.name for pod in files.pods if (gain := files.gain_of(pod))}
    if blocker and blocker.reason == UNKNOWN_SERVER and _was_ready(draft):
        return Decision(requests.all, _as_before(draft, served, setups), again_in, given)
    ahead, asked = next_images(outcomes.ahead, setups), draft.spec.engine.next_images
    draft.update(
        next_images=tuple(each for each in ahead if each.image in asked) or None,
        other_images=tuple(each for each in ahead if each.image not in asked) or None,
    )
    job, notes = replace(job, status=draft.status), (draft.records.remark, files.why_no_gain())
    status = summarise(job, blocker, outcomes.current, seen.now, *notes, setups)
    return Decision(requests.all, status, again_in, given)


def _was_ready(draft: Draft) -> bool:
    ready = draft.job.status.condition("Ready")
    return draft.is_same_work and ready is not None and ready.status == "True"


def _as_before(draft: Draft, served: Sequence[Run], setups: Setups) -> Status:
    """Return the last status, for a tuned server whose pods are gone or have not yet logged."""
    kept = ("pods", "servers", "mounts", "files_changed", "rollout", "tags", "plugin_refused")
    update = {name: getattr(draft.status, name) for name in kept}
    job = replace(draft.job, status=draft.job.status.model_copy(update=update))
    own = {run.device: run for run in served if run.images[0] == draft.status.image}
    return with_effective(job, own, draft.seen.now, setups)
