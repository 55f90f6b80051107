"""From what is observed of a job to what should be done, wished and reported. Pure.

No state is kept between calls, so the operator can be stopped at any point. Each action changes
what is observed next, and the status is right once no action is left and every wish is answered.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pydantic import ValidationError

from moetune._base.errors import MoetuneError
from moetune._base.schema import explain
from moetune_operator._jobs.actions import JobAction, Observation, Publish, workload_of
from moetune_operator._jobs.devices import Devices, choose_devices
from moetune_operator._jobs.publish import (
    KEPT_IMAGES,
    NOTHING,
    Cluster,
    build_published,
    is_as_wanted,
    publication,
    retained_files,
)
from moetune_operator._jobs.rollout import Fleet
from moetune_operator._jobs.run_records import Run, read_records
from moetune_operator._jobs.run_selection import DeviceOutcome, Target, Tuning
from moetune_operator._jobs.serving_pods import moved_to
from moetune_operator._jobs.status import summarise, timestamp
from moetune_operator._kube.workloads import follow
from moetune_operator._resource.images import may_move
from moetune_operator._resource.names import published_name
from moetune_operator._resource.spec import Device, Spec
from moetune_operator._resource.status import Status
from moetune_operator._runtime.actions import Agenda, Delete, one_line
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.state import TaskState, Wish

_PUBLISH = "publish"
_EARLIER_RUNS = 3  # of each device, to pin
_MAX_MOVES = 16


@dataclass(frozen=True)
class Decision:
    actions: list[JobAction]
    wishes: list[Wish]
    status: Status | None  # None until every wish is answered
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
        self._agenda = Agenda[JobAction](seen.faults)
        self._records = read_records(seen.job, seen.config_maps.values())
        self._runs = self._records.runs
        self._status = seen.job.status.model_copy(update={"model": str(spec.model)})

    def decide(self) -> Decision:
        target, obstacle = self._target()
        if self._agenda.actions:
            return Decision(self._agenda.actions, [], None)
        self._spec = target.spec
        tuning = Tuning(self._seen, self._settings, self._agenda, target, self._runs)
        shapes = obstacle or tuning.shapes()
        if isinstance(shapes, TaskState):
            obstacle, devices = shapes, self._devices(lambda device: True)
            outcomes = [self._waiting(device, shapes, tuning) for device in devices.tuned]
        else:
            devices = self._devices(lambda device: tuning.has_run(device, shapes))
            obstacle = devices.obstacle or self._bad_pin(devices)
            outcomes = [tuning.device(device, shapes) for device in devices.tuned]
        # A run that is about to be kept may be one whose record was deleted, and is served.
        if self._agenda.actions or not tuning.is_answered:
            return Decision(self._agenda.actions, tuning.wishes, None)
        outcomes = [replace(each, earlier=self._earlier(each)) for each in outcomes]
        obstacle = self._publish(outcomes, devices, tidy=obstacle is None) or obstacle
        fleet = Fleet(self._seen, self._agenda, self._status, devices.tuned, self._runs)
        self._update(pods=fleet.count())
        if self._spec.rollout.policy == "OnChange" and not (self._spec.suspend or obstacle):
            obstacle = fleet.roll_out(outcomes, allowed=self._settings.may_restart)
        job = replace(self._job, status=self._status)
        status = summarise(job, obstacle, outcomes, self._seen.now, self._records.remark)
        return Decision(self._agenda.actions, tuning.wishes, status, fleet.again_in)

    def _update(self, **fields: object) -> None:
        self._status = self._status.model_copy(update=fields)

    def _target(self) -> tuple[Target, TaskState | None]:
        spec, before = self._spec, self._job.status
        engine, obstacle = spec.engine, None
        secrets: tuple[str, ...] = ()
        if reference := spec.workload_ref:
            engine = engine.model_copy(update={"image": before.image or ""})
            body = workload_of(self._seen, self._agenda, (reference.kind, reference.name))
            try:
                if not isinstance(body, dict):
                    raise MoetuneError(body)
                found = follow(body, reference.container)
                policy, secrets = engine.pull_policy or found.pull_policy, found.pull_secrets
                engine = engine.model_copy(update={"image": found.image, "pull_policy": policy})
            except MoetuneError as error:
                message = one_line(f"The {reference.kind} {reference.name} {error}.")
                obstacle = TaskState("Blocked", "WorkloadUnusable", message)
        moves = self._moves(engine.image)
        self._update(image=engine.image or None, moved_to=moves or None)
        spec = spec.model_copy(update={"engine": engine})
        return Target(spec, secrets, moves[-1] if moves else None), obstacle

    def _moves(self, image: str) -> tuple[str, ...]:
        """Each digest counts once, or nodes with different copies would tune again for ever."""
        before = self._job.status
        moves = before.moved_to or () if before.image == image else ()
        runs = [kept.run for kept in self._runs if kept.run.images[0] == image]
        if known := [run.image_digest for run in runs if run.image_digest and may_move(image)]:
            since = timestamp(min(run.result.created for run in runs))
            if new := moved_to(self._seen.servers, image, since, [*known, *moves]):
                return (*moves, new)[-_MAX_MOVES:]
        return moves

    def _devices(self, is_done: Callable[[Device], bool]) -> Devices:
        before = self._job.status
        same = (before.observed_generation, before.image) == (
            self._job.generation,
            self._status.image,
        )
        devices = choose_devices(
            self._spec,
            before,
            self._seen.nodes.values(),
            self._settings,
            is_done,
            same_work=same,
        )
        self._update(discovered=devices.discovered or None, left_out=devices.left_out or None)
        return devices

    def _waiting(self, device: Device, cause: TaskState, tuning: Tuning) -> DeviceOutcome:
        """While the model or the image is not known, a running Job may turn out to be wanted."""
        state = TaskState("Pending", "Planning", "Waiting for the model's shape and the image.")
        before = next((each for each in self._job.status.devices if each.name == device.name), None)
        if before is None or cause.phase in ("Failed", "Suspended") or self._spec.suspend:
            return DeviceOutcome(device.name, state)
        tuning.keep(before.job, shared=before.job_namespace is not None)
        return DeviceOutcome(
            device.name, replace(state, job=before.job), None, before.job_namespace
        )

    def _bad_pin(self, devices: Devices) -> TaskState | None:
        names = [device.name for device in devices.tuned]
        known = {*names, *(kept.run.device for kept in self._runs)}
        if unknown := sorted(self._spec.pin.keys() - known):
            message = f"spec.pin names {unknown[0][:63]}, but the devices are {', '.join(names)}."
            return TaskState("Failed", "PinRefused", one_line(message))
        return None

    def _earlier(self, outcome: DeviceOutcome) -> list[Run]:
        current = outcome.kept and outcome.kept.run.id
        runs = {k.run.id: k.run for k in reversed(self._runs) if k.run.device == outcome.name}
        others = (run for name, run in runs.items() if name != current)
        return sorted(others, key=lambda run: -run.serial)[:_EARLIER_RUNS]

    def _publish(
        self, outcomes: Sequence[DeviceOutcome], devices: Devices, *, tidy: bool
    ) -> TaskState | None:
        """The status names only files that are in the ConfigMap, since the webhook goes by it."""
        name, present = published_name(self._job.name), self._seen.config_maps
        current, last_good = self._candidates(outcomes)
        runs = [*current, *last_good]
        if not runs and name not in present:
            self._update(config_map=None, mounts=())
            return None
        try:
            cluster = Cluster(devices.tuned, list(self._seen.nodes.values()))
            retained = NOTHING
            if self._records.unreadable:
                readable = [kept.run for kept in self._runs]
                data = present.get(name, {}).get("data", {})
                retained = retained_files(data, self._status.mounts, current, readable)
            wanted = publication(runs, self._images(runs), self._spec, cluster, retained)
        except MoetuneError as error:
            return TaskState("Blocked", "PublishFailed", f"Cannot publish the files: {error}")
        bodies = {body["metadata"]["name"]: body for body in build_published(self._job, wanted)}
        if due := [body for n, body in bodies.items() if not is_as_wanted(present.get(n), body)]:
            fault = self._agenda.attempt(Publish(_PUBLISH, due))
            return TaskState("Blocked", "PublishFailed", f"Cannot publish the files: {fault}")
        if wanted.mounts != self._status.mounts:
            self._update(files_changed=timestamp(self._seen.now))
        self._update(config_map=name, mounts=wanted.mounts)
        kept = [*wanted.runs, *(run for outcome in outcomes for run in outcome.earlier)]
        kept += [outcome.kept.run for outcome in outcomes if outcome.kept]
        needed = {*bodies, *self._records.unreadable, *(run.name(self._job) for run in kept)}
        for unwanted in sorted(present.keys() - needed):
            if tidy:
                self._agenda.attempt(Delete(f"delete {unwanted}", "ConfigMap", unwanted))
        return None

    def _candidates(self, outcomes: Sequence[DeviceOutcome]) -> tuple[list[Run], list[Run]]:
        """Return the runs that the spec asks for, and all that may stand in for a missing one."""
        pins, devices = self._spec.pin, self._spec.devices
        runs = [kept.run for kept in self._runs]
        runs = [run for run in runs if not devices or run.device in {d.name for d in devices}]
        refused = {outcome.name for outcome in outcomes if outcome.state.reason == "PinRefused"}
        pinned = [
            run
            for run in runs
            if run.device in pins.keys() - refused and run.id.startswith(pins[run.device])
        ]
        return [*pinned, *(outcome.kept.run for outcome in outcomes if outcome.kept)], runs

    def _images(self, runs: Sequence[Run]) -> list[str]:
        """The latest, and any that a labelled pod still runs."""
        mounted = (mount.images[0] for mount in self._status.mounts)
        images = dict.fromkeys([self._spec.engine.image, *mounted, *(r.images[0] for r in runs)])
        return [
            image
            for index, image in enumerate(images)
            if index < KEPT_IMAGES or any(server.runs(image) for server in self._seen.servers)
        ]
