"""The fourth step of a decision: publishes the files, and deletes records that are not needed."""

from collections.abc import Sequence

from moetune._base.errors import MoetuneError
from moetune_operator._jobs.client import is_as_wanted
from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.publish.backends import Cluster
from moetune_operator._jobs.publish.config_maps import KEPT_IMAGES, build_published, publication
from moetune_operator._jobs.publish.setups import Setups
from moetune_operator._jobs.tune.outcomes import Outcomes
from moetune_operator._jobs.tune.target import Target
from moetune_operator._resource.names import FILES_SUFFIX, published_name
from moetune_operator._resource.status import timestamp
from moetune_operator._tasks.state import TaskState


def publish(
    draft: Draft, target: Target, outcomes: Outcomes, setups: Setups
) -> Sequence[Run] | TaskState:
    """Return the runs that are served, or what holds that up.

    The status names only files that are in a ConfigMap already, since the webhook relies on it.
    """
    job, seen, runs = draft.job, draft.seen, _candidates(draft, outcomes)
    name, present = published_name(job.name), draft.client.config_maps
    if not runs and name not in present:
        draft.update(config_map=None, mounts=())
        return ()
    try:
        placements = [*target.placements, *(pod.facts.placement for pod in seen.serving_pods)]
        cluster = Cluster(outcomes.devices, list(seen.nodes.values()), placements)
        images = _images(draft, runs, list(outcomes.ahead))
        wanted = publication(job.name, runs, images, draft.spec, cluster, setups)
        bodies = {body["metadata"]["name"]: body for body in build_published(job, wanted)}
        if due := [body for n, body in bodies.items() if not is_as_wanted(present.get(n), body)]:
            raise MoetuneError(draft.plan.add("publish", draft.client.write, *due))
    except MoetuneError as error:
        return TaskState("Blocked", "PublishFailed", f"Cannot publish the files: {error}")
    if wanted.mounts != draft.status.mounts:
        draft.update(files_changed=timestamp(seen.now), withheld_from=None)
    draft.update(config_map=name, mounts=wanted.mounts)
    saved = [*wanted.runs, *outcomes.runs, *(r for each in outcomes.current for r in each.earlier)]
    needed = {*bodies, *draft.records.unreadable, *(run.name(job) for run in saved)}
    for unwanted in sorted(present.keys() - needed):
        if not (outcomes.blocker or unwanted.endswith(FILES_SUFFIX)):
            draft.plan.add(f"delete {unwanted}", draft.client.delete, unwanted)
    return wanted.runs


def _candidates(draft: Draft, outcomes: Outcomes) -> list[Run]:
    """Return the runs that the spec asks for, and then all that may stand in for a missing one."""
    pins, devices, every = draft.spec.pin, draft.spec.devices, outcomes.every
    runs = [run for run in draft.runs if not devices or run.device in {d.name for d in devices}]
    held = pins.keys() - {each.name for each in every if each.state.reason == "PinRefused"}
    pinned = [run for run in runs if run.device in held and run.id.startswith(pins[run.device])]
    return [*pinned, *outcomes.runs, *runs]


def _images(draft: Draft, runs: Sequence[Run], ahead: Sequence[str]) -> list[str]:
    """Return the images to serve: the latest few, any that a pod still runs, and the next."""
    mounted = (mount.images[0] for mount in draft.status.mounts)
    images = dict.fromkeys([draft.spec.engine.image, *mounted, *(run.images[0] for run in runs)])
    kept = [
        image
        for index, image in enumerate(each for each in images if each not in ahead)
        if index < KEPT_IMAGES or any(pod.runs(image) for pod in draft.seen.serving_pods)
    ]
    return [*kept[:1], *ahead, *kept[1:]]
