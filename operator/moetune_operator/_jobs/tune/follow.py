"""The first step of a decision: finds the server, its images, and where their tags point."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from moetune._base.errors import MoetuneError
from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.observe.serving_pods import running_digests
from moetune_operator._jobs.tune import target as targets
from moetune_operator._jobs.tune.target import Followed, Target, UnknownServerError
from moetune_operator._resource.images import may_move, same_image
from moetune_operator._resource.status import Tag, timestamp
from moetune_operator._runtime.actions import one_line
from moetune_operator._tasks.state import TaskState

UNKNOWN_SERVER = "ServerUnknown"
_MAX_NEXT_IMAGES = 3
_MAX_DIGESTS = 128  # that are remembered


def find_target(draft: Draft) -> tuple[Target, TaskState | None]:
    """Return what to tune, and what holds that up. The draft's spec becomes the target's."""
    spec, before, blocker = draft.spec, draft.job.status, None
    image = spec.engine.image or before.image or ""
    try:
        followed = _followed(draft)
        image = spec.engine.image or (followed.containers[0].image if followed else "")
        nodes = list(draft.seen.nodes.values())
        target = targets.resolve(spec, followed, nodes, before.tuned_for, draft.settings)
        draft.update(model=str(target.spec.model), tuned_for=target.tuned_for)
    except MoetuneError as error:
        reason = UNKNOWN_SERVER if isinstance(error, UnknownServerError) else "WorkloadUnusable"
        blocker = TaskState("Blocked", reason, one_line(str(error)))
        engine = spec.engine.model_copy(update={"image": image})
        target = Target(spec.model_copy(update={"engine": engine}))
        draft.update(model=str(spec.model) if spec.model else before.model)
    digests, draft.spec = _digests(draft, image), target.spec
    draft.update(image=image or None, moved_to=digests or None, tags=_tags(draft) or None)
    return replace(target, new_digest=digests[-1] if digests else None), blocker


def next_images(draft: Draft) -> list[str]:
    """Return the further images to tune. A policy's server may run several at once."""
    spec, pods = draft.spec, draft.seen.serving_pods
    newest_first = sorted(pods, key=lambda pod: (pod.created, pod.name), reverse=True)
    running = [pod.serving.image for pod in newest_first if pod.is_ready] if spec.server else []
    images = [spec.engine.image, *spec.engine.aliases]
    known = len(images)
    for image in (*spec.engine.next_images, *running):
        images += [] if any(same_image(image, each) for each in images) else [image]
    return images[known:][:_MAX_NEXT_IMAGES]


def _followed(draft: Draft) -> Followed | None:
    spec, pods = draft.spec, draft.seen.serving_pods
    if reference := spec.workload_ref:
        try:
            if not isinstance(body := draft.client.read(reference.kind, reference.name), dict):
                raise MoetuneError(body or "does not exist")
            return targets.follow_workload(body, reference.container, pods, partial(_data, draft))
        except MoetuneError as error:
            raise MoetuneError(f"The {reference.kind} {reference.name} {error}.") from None
    is_enough = spec.engine.image and (spec.model or spec.engine.args)
    return targets.follow_pods(pods) if spec.pod_selector and (pods or not is_enough) else None


def _data(draft: Draft, name: str) -> Mapping[str, str] | None:
    if isinstance(body := draft.client.read("ConfigMap", name), str):
        # Going on without it would start a tuning of another server.
        raise MoetuneError(f"has the ConfigMap {name}, which {body}")
    return body.get("data", {}) if body else None


def _digests(draft: Draft, image: str) -> tuple[str, ...]:
    """Return the digests that the image's tag has moved to, as the serving pods show them.

    Each counts once. Otherwise nodes with different copies would cause endless tuning.
    """
    before = draft.job.status
    digests = before.moved_to or () if before.image == image else ()
    runs = [run for run in draft.runs if run.images[0] == image]
    tuned = {run.image_digest for run in runs if run.image_digest}
    if not (tuned and may_move(image)):
        return digests
    since = timestamp(min(draft.seen.now, *(run.result.created for run in runs)))
    running = running_digests(draft.seen.serving_pods, image, since)
    # All new ones are added at once, which takes one tuning. None that a pod runs is dropped.
    whole = [*digests, *(each for each in running if each not in {*digests, *tuned})]
    unused = [each for each in whole[:-1] if each not in running]
    dropped = unused[: max(len(whole) - _MAX_DIGESTS, 0)]
    return tuple(each for each in whole if each not in dropped)


def _tags(draft: Draft) -> tuple[Tag, ...]:
    """Return where each moving tag points, by the newest pod or the first run of a digest.

    A later run of the same digest says nothing, since its node may have had an old copy.
    """
    first = {(run.images[0], run.image_digest): run.result.created for run in draft.runs}
    seen = [(timestamp(at), image, own) for (image, own), at in first.items() if own]
    images = sorted({image for _, image, _ in seen if may_move(image)})
    seen += [
        (pod.created, *each) for pod in draft.seen.serving_pods for each in pod.digests.items()
    ]
    before = {(tag.image, tag.digest): tag.since for tag in draft.job.status.tags or ()}
    seen += [(since, *key) for key, since in before.items()]
    latest = {image: max(each for each in seen if same_image(each[1], image)) for image in images}
    return tuple(
        Tag(image=image, digest=own, since=before.get((image, own), since))
        for image, (since, _, own) in latest.items()
    )
