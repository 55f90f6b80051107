"""Decides a job's actions, task requests and status from what is observed. It has no side effects.

No state is kept between calls, so the operator can be stopped at any point. Each action changes
what is observed next. The status is final once no action is left and every request is answered.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from pydantic import ValidationError

from moetune._base.errors import MoetuneError
from moetune._base.schema import explain
from moetune_operator._jobs.actions import JobAction, Observation, Publish, workload_of
from moetune_operator._jobs.observe.run_records import Run, read_records
from moetune_operator._jobs.observe.serving_pods import running_digests
from moetune_operator._jobs.observe.traffic import data_ranks, traffic_of, traffic_status
from moetune_operator._jobs.publish.backends import Cluster
from moetune_operator._jobs.publish.config_maps import (
    KEPT_IMAGES,
    build_published,
    is_as_wanted,
    publication,
)
from moetune_operator._jobs.publish.pod_files import PodFiles
from moetune_operator._jobs.publish.setups import Setups
from moetune_operator._jobs.report.device_status import next_images
from moetune_operator._jobs.report.server_states import ServerStates
from moetune_operator._jobs.report.status import summarise, with_effective
from moetune_operator._jobs.rollout.decide import Rollout, carried_over
from moetune_operator._jobs.tune.devices import Devices, choose_devices
from moetune_operator._jobs.tune.plans import JobPlan, Plans
from moetune_operator._jobs.tune.run_selection import DeviceOutcome, RunSelection
from moetune_operator._jobs.tune.target import (
    Followed,
    Target,
    UnknownServerError,
    follow_pods,
    follow_workload,
    resolve,
)
from moetune_operator._jobs.tune.task_requests import Requester, TaskRequests
from moetune_operator._resource.images import may_move, same_image
from moetune_operator._resource.names import published_name
from moetune_operator._resource.spec import Device, Spec
from moetune_operator._resource.status import DeviceStatus, Status, TrafficStatus, timestamp
from moetune_operator._runtime.actions import ActionPlan, Delete, one_line
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.state import TaskRequest, TaskState

_PUBLISH, _UNKNOWN_SERVER = "publish", "ServerUnknown"
_EARLIER_RUNS = 3  # kept for each device, so that users can pin them
_MAX_NEXT_IMAGES = 3
_MAX_DIGESTS = 128  # that are remembered


@dataclass(frozen=True)
class Decision:
    actions: list[JobAction]
    task_requests: list[TaskRequest]
    status: Status | None  # None until every task request is answered
    again_in: float | None = None  # seconds


def decide(seen: Observation, settings: Settings) -> Decision:
    try:
        spec = Spec.model_validate(seen.job.raw_spec)
    except ValidationError as error:
        problem = TaskState("Failed", "InvalidSpec", one_line(f"spec.{explain(error)}"))
        return Decision([], [], summarise(seen.job, problem, [], seen.now))
    return _Decider(seen, spec, settings).decide()


class _Decider:
    def __init__(self, seen: Observation, spec: Spec, settings: Settings) -> None:
        self._seen, self._job, self._spec, self._settings = seen, seen.job, spec, settings
        self._action_plan = ActionPlan[JobAction](seen.errors)
        self._records = read_records(seen.job, seen.config_maps.values())
        self._runs = self._records.runs
        self._status = seen.job.status
        requester = Requester(seen.job.key, seen.job.uid, seen.job.generation, seen.job.reference)
        self._requests = TaskRequests(requester, seen.states, settings, paused=spec.suspend)
        self._published: Sequence[Run] = ()
        self._setups = Setups(spec.apply)

    def decide(self) -> Decision:
        actions, requests = self._action_plan.actions, self._requests
        target, blocker = self._target()
        if actions:
            return Decision(actions, [], None)
        self._spec = target.spec
        self._choose_setups()
        selection = self._selection(target)
        plans = Plans(self._job.uid, target, self._settings, requests)
        plan = blocker or plans.of_job()
        if isinstance(plan, TaskState):
            blocker, devices = plan, self._devices(target, lambda device: True)
            before = self._job.status
            outcomes = [self._waiting(device, plan, before.devices) for device in devices.tuned]
            ahead = {
                each.image: [self._waiting(device, plan, each.devices) for device in devices.tuned]
                for each in before.next_images or ()
            }
        else:
            devices = self._devices(target, partial(selection.has_run, plan=plan))
            blocker = devices.blocker or self._bad_pin(devices)
            outcomes = [selection.device(device, plan) for device in devices.tuned]
            ahead = {
                image: [
                    self._selection(target.with_image(image)).device(d, plan) for d in devices.tuned
                ]
                for image in self._next_images()
            }
        # Publishing waits, since a run that is about to be saved may replace a deleted record whose
        # files are being served.
        is_ready_to_publish = not actions and requests.is_answered
        if is_ready_to_publish:
            outcomes = [replace(each, earlier=self._earlier(each, ahead)) for each in outcomes]
            every = [*outcomes, *chain(*ahead.values())]
            failure = self._publish(every, target, devices, list(ahead), clean_up=blocker is None)
            blocker = failure or blocker
        files = PodFiles(
            self._seen, self._status, devices.tuned, self._runs, self._published, self._setups
        )
        # Also without a status, since the requests for the servers' models must stand.
        self._check_servers(files, plans, None if isinstance(plan, TaskState) else plan, outcomes)
        if actions or not (is_ready_to_publish and requests.is_answered):
            return Decision(actions, requests.all, None)
        blocker, again_in = self._roll_out(files, blocker, [outcomes, *ahead.values()])
        if blocker and blocker.reason == _UNKNOWN_SERVER and self._was_ready():
            return Decision(actions, requests.all, self._as_before(), again_in)
        self._update(next_images=next_images(ahead, self._setups))
        job, now = replace(self._job, status=self._status), self._seen.now
        notes = self._records.remark, files.withheld_file()
        status = summarise(job, blocker, outcomes, now, *notes, self._setups)
        return Decision(actions, requests.all, status, again_in)

    def _update(self, **fields: object) -> None:
        self._status = self._status.model_copy(update=fields)

    def _selection(self, target: Target) -> RunSelection:
        plan, runs = self._action_plan, self._runs
        return RunSelection(self._seen, self._settings, plan, target, runs, self._requests)

    def _choose_setups(self) -> None:
        spec, before = self._spec, self._job.status
        traffic = traffic_status(spec, self._seen.traffic, before.traffic, self._status.tuned_for)
        self._update(traffic=None if traffic == TrafficStatus(kind="mixed") else traffic)
        ranks = data_ranks(spec, self._status.tuned_for)
        withdrawn = carried_over(before.rollout, spec).withdrawn
        self._setups = Setups(spec.apply, traffic_of(traffic, ranks), withdrawn, self._settings)

    def _next_images(self) -> list[str]:
        """Return the further images to tune. A policy's server may run several at once."""
        spec, pods = self._spec, self._seen.serving_pods
        newest_first = sorted(pods, key=lambda pod: (pod.created, pod.name), reverse=True)
        running = [pod.serving.image for pod in newest_first if pod.is_ready] if spec.server else []
        images = [spec.engine.image, *spec.engine.aliases]
        known = len(images)
        for image in (*spec.engine.next_images, *running):
            images += [] if any(same_image(image, each) for each in images) else [image]
        return images[known:][:_MAX_NEXT_IMAGES]

    def _roll_out(
        self,
        files: PodFiles,
        blocker: TaskState | None,
        by_image: Sequence[Sequence[DeviceOutcome]],
    ) -> tuple[TaskState | None, float | None]:
        """Decide the restarts. Return what holds the job up, and when to look again."""
        spec, over = self._spec, ("Failed", "Succeeded")
        is_wanted = spec.rollout.policy == "OnChange" and not spec.suspend
        if is_wanted and not (self._settings.may_restart or blocker):
            message = "The chart has rollout.enabled off, so rollout.policy cannot be OnChange."
            blocker = TaskState("Blocked", "RestartFailed", message)
        # The off switch works whatever else is wrong, as long as new pods get nothing.
        is_off = not spec.apply.files and not any(
            m.files or m.backends for m in self._status.mounts
        )
        may_start = is_wanted and self._settings.may_restart and (is_off or not blocker)
        images = [spec.engine.image, *self._next_images()]
        unfinished = {
            image: {
                each.name for each in outcomes if not each.saved and each.state.phase not in over
            }
            for image, outcomes in zip(images, by_image, strict=False)
        }
        rollout = Rollout(self._seen, self._action_plan, spec, files)
        status = rollout.decide(may_start=may_start, unfinished=unfinished)
        self._update(rollout=status)
        if status and status.stopped:
            blocker = TaskState("Blocked", "RestartFailed", status.stopped)
        return blocker, rollout.again_in

    def _check_servers(
        self,
        files: PodFiles,
        plans: Plans,
        plan: JobPlan | None,
        outcomes: Sequence[DeviceOutcome],
    ) -> None:
        current = {outcome.saved.run.id for outcome in outcomes if outcome.saved}
        states = ServerStates(files, plans, plan, current)
        servers = states.of(files.pods)
        self._update(pods=files.count(), servers=servers, withheld_from=states.withheld_from)

    def _was_ready(self) -> bool:
        before = self._job.status
        ready, is_same = before.condition("Ready"), before.image == self._status.image
        is_current = is_same and before.observed_generation == self._job.generation
        return is_current and ready is not None and ready.status == "True"

    def _as_before(self) -> Status:
        """Return the last status, for a tuned server whose pods are gone or have not yet logged."""
        kept = ("pods", "servers", "mounts", "files_changed", "rollout")
        update = {name: getattr(self._status, name) for name in kept}
        job = replace(self._job, status=self._job.status.model_copy(update=update))
        own = (run for run in self._published if run.images[0] == self._status.image)
        return with_effective(job, {run.device: run for run in own}, self._seen.now, self._setups)

    def _target(self) -> tuple[Target, TaskState | None]:
        spec, before, blocker = self._spec, self._job.status, None
        image = spec.engine.image or before.image or ""
        try:
            followed = self._followed()
            image = spec.engine.image or (followed.containers[0].image if followed else "")
            nodes = list(self._seen.nodes.values())
            target = resolve(spec, followed, nodes, before.tuned_for, self._settings)
            self._update(model=str(target.spec.model), tuned_for=target.tuned_for)
        except MoetuneError as error:
            reason = (
                _UNKNOWN_SERVER if isinstance(error, UnknownServerError) else "WorkloadUnusable"
            )
            blocker = TaskState("Blocked", reason, one_line(str(error)))
            engine = spec.engine.model_copy(update={"image": image})
            target = Target(spec.model_copy(update={"engine": engine}))
            self._update(model=str(spec.model) if spec.model else before.model)
        digests = self._digests(image)
        self._update(image=image or None, moved_to=digests or None)
        return replace(target, new_digest=digests[-1] if digests else None), blocker

    def _followed(self) -> Followed | None:
        spec, pods = self._spec, self._seen.serving_pods
        if reference := spec.workload_ref:
            body = workload_of(self._seen, self._action_plan, (reference.kind, reference.name))
            try:
                if not isinstance(body, dict):
                    raise MoetuneError(body)
                unread: list[str] = []
                config_maps = partial(self._config_map, unread)
                followed = follow_workload(body, reference.container, pods, config_maps)
                if unread:  # Going on without it would start a tuning of another server.
                    raise MoetuneError(unread[0])
                return followed
            except MoetuneError as error:
                raise MoetuneError(f"The {reference.kind} {reference.name} {error}.") from None
        is_enough = spec.engine.image and (spec.model or spec.engine.args)
        return follow_pods(pods) if spec.pod_selector and (pods or not is_enough) else None

    def _config_map(self, unread: list[str], name: str) -> Mapping[str, str] | None:
        body = workload_of(self._seen, self._action_plan, ("ConfigMap", name))
        if ("ConfigMap", name) not in self._seen.workloads:
            unread.append(f"has the ConfigMap {name}, which {body or 'is being read'}")
        return body.get("data", {}) if isinstance(body, dict) else None

    def _digests(self, image: str) -> tuple[str, ...]:
        """Return the digests that the image's tag has moved to, as the serving pods show them.

        Each counts once. Otherwise nodes with different copies would cause endless tuning.
        """
        before = self._job.status
        digests = before.moved_to or () if before.image == image else ()
        runs = [saved.run for saved in self._runs if saved.run.images[0] == image]
        tuned = {run.image_digest for run in runs if run.image_digest}
        if not (tuned and may_move(image)):
            return digests
        since = timestamp(min(self._seen.now, *(run.result.created for run in runs)))
        running = running_digests(self._seen.serving_pods, image, since)
        # All new ones are added at once, which takes one tuning. None that a pod runs is dropped.
        whole = [*digests, *(each for each in running if each not in {*digests, *tuned})]
        unused = [each for each in whole[:-1] if each not in running]
        dropped = unused[: max(len(whole) - _MAX_DIGESTS, 0)]
        return tuple(each for each in whole if each not in dropped)

    def _devices(self, target: Target, is_done: Callable[[Device], bool]) -> Devices:
        before = self._job.status
        same = (before.observed_generation, before.image) == (
            self._job.generation,
            self._status.image,
        )
        devices = choose_devices(
            target,
            before,
            self._seen.nodes.values(),
            self._settings,
            is_done,
            same_work=same,
        )
        self._update(discovered=devices.discovered or None, left_out=devices.left_out or None)
        return devices

    def _waiting(
        self, device: Device, cause: TaskState, known: Sequence[DeviceStatus]
    ) -> DeviceOutcome:
        """Return the outcome while the model or image is unknown, and retain any running Job."""
        state = TaskState("Pending", "Planning", "Waiting for the model's shape and the image.")
        before = next((each for each in known if each.name == device.name), None)
        if before is None or cause.phase in ("Failed", "Suspended") or self._spec.suspend:
            return DeviceOutcome(device.name, state)
        self._requests.retain_job(before.job, shared=before.job_namespace is not None)
        return DeviceOutcome(
            device.name, replace(state, batch_job=before.job), None, before.job_namespace
        )

    def _bad_pin(self, devices: Devices) -> TaskState | None:
        names = [device.name for device in devices.tuned]
        known = {*names, *(saved.run.device for saved in self._runs)}
        if unknown := sorted(self._spec.pin.keys() - known):
            message = f"spec.pin names {unknown[0][:63]}, but the devices are {', '.join(names)}."
            return TaskState("Failed", "PinRefused", one_line(message))
        return None

    def _earlier(self, outcome: DeviceOutcome, ahead: Collection[str]) -> list[Run]:
        current = outcome.saved and outcome.saved.run.id
        runs = {k.run.id: k.run for k in reversed(self._runs) if k.run.device == outcome.name}
        others = (
            run for name, run in runs.items() if name != current and run.images[0] not in ahead
        )
        return sorted(others, key=lambda run: -run.serial)[:_EARLIER_RUNS]

    def _publish(
        self,
        outcomes: Sequence[DeviceOutcome],
        target: Target,
        devices: Devices,
        ahead: Sequence[str],
        *,
        clean_up: bool,
    ) -> TaskState | None:
        """Publish the files and delete unneeded records. Return any blocker.

        The status names only files that are in the ConfigMap already, since the webhook relies on
        it.
        """
        name, present = published_name(self._job.name), self._seen.config_maps
        current, last_good = self._candidates(outcomes)
        runs = [*current, *last_good]
        if not runs and name not in present:
            self._update(config_map=None, mounts=())
            return None
        try:
            placements = [*target.placements, *(p.facts.placement for p in self._seen.serving_pods)]
            cluster = Cluster(devices.tuned, list(self._seen.nodes.values()), placements)
            images = self._images(runs, ahead)
            wanted = publication(runs, images, self._spec, cluster, self._setups)
        except MoetuneError as error:
            return TaskState("Blocked", "PublishFailed", f"Cannot publish the files: {error}")
        bodies = {body["metadata"]["name"]: body for body in build_published(self._job, wanted)}
        if due := [body for n, body in bodies.items() if not is_as_wanted(present.get(n), body)]:
            why = self._action_plan.add(Publish(_PUBLISH, due))
            return TaskState("Blocked", "PublishFailed", f"Cannot publish the files: {why}")
        if wanted.mounts != self._status.mounts:
            self._update(files_changed=timestamp(self._seen.now), withheld_from=None)
        self._published = wanted.runs
        self._update(config_map=name, mounts=wanted.mounts)
        saved = [*wanted.runs, *(run for outcome in outcomes for run in outcome.earlier)]
        saved += [outcome.saved.run for outcome in outcomes if outcome.saved]
        needed = {*bodies, *self._records.unreadable, *(run.name(self._job) for run in saved)}
        for unwanted in sorted(present.keys() - needed):
            if clean_up:
                self._action_plan.add(Delete(f"delete {unwanted}", "ConfigMap", unwanted))
        return None

    def _candidates(self, outcomes: Sequence[DeviceOutcome]) -> tuple[list[Run], list[Run]]:
        """Return the runs that the spec asks for, and all that may stand in for a missing one."""
        pins, devices = self._spec.pin, self._spec.devices
        runs = [saved.run for saved in self._runs]
        runs = [run for run in runs if not devices or run.device in {d.name for d in devices}]
        refused = {outcome.name for outcome in outcomes if outcome.state.reason == "PinRefused"}
        pinned = [
            run
            for run in runs
            if run.device in pins.keys() - refused and run.id.startswith(pins[run.device])
        ]
        return [*pinned, *(outcome.saved.run for outcome in outcomes if outcome.saved)], runs

    def _images(self, runs: Sequence[Run], ahead: Sequence[str]) -> list[str]:
        """Return the images to serve: the latest few, any that a pod still runs, and the next."""
        mounted = (mount.images[0] for mount in self._status.mounts)
        images = dict.fromkeys([self._spec.engine.image, *mounted, *(r.images[0] for r in runs)])
        kept = [
            image
            for index, image in enumerate(each for each in images if each not in ahead)
            if index < KEPT_IMAGES or any(pod.runs(image) for pod in self._seen.serving_pods)
        ]
        return [*kept[:1], *ahead, *kept[1:]]
