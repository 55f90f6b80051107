"""Builds the patches that restart a workload by its pod template, and that take that back."""

from collections.abc import Mapping, Sequence

from moetune._base.schema import digest
from moetune_operator._injection.inject import (
    Files,
    annotated_files,
    annotations_of,
    files_annotation,
)
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.workloads import Path, templates
from moetune_operator._resource.names import (
    FILES_ANNOTATION,
    JOB_LABEL,
    RESTART_ANNOTATION,
    Manifest,
)

_OURS = (RESTART_ANNOTATION, FILES_ANNOTATION)


def mark_of(files: Files) -> str:
    return digest(files, length=12)


def has_mark(workload: Manifest, mark: str) -> bool:
    marks = (annotations_of(each).get(RESTART_ANNOTATION) for each in templates(workload).values())
    return mark in marks


def is_patched_by_hand(workload: Manifest) -> bool:
    """Return whether it mounts the files by itself, and so does not depend on the webhook."""
    return any(map(annotated_files, templates(workload).values()))


def template_digest(workload: Manifest) -> str:
    """Return a digest that changes with the pod templates, but not with our annotations."""
    parts = [
        (
            each["spec"],
            each.get("metadata", {}).get("labels"),
            {key: value for key, value in annotations_of(each).items() if key not in _OURS},
        )
        for each in templates(workload).values()
    ]
    return digest(parts, length=12)


def our_annotations(workload: Manifest) -> dict[str, str]:
    """Return them by the template's path and their own name."""
    return {
        _name(path, key): value
        for path, each in templates(workload).items()
        for key, value in annotations_of(each).items()
        if key in _OURS
    }


def restart_patch(
    workload: Manifest, files: Files, mark: str, stale: Sequence[ServingPod]
) -> Manifest | None:
    """Return the patch, or None if no template is that of the stale pods."""
    changes: dict[Path, Mapping[str, str | None]] = {}
    for path, template in templates(workload).items():
        images = [container.get("image", "") for container in template["spec"]["containers"]]
        label = template.get("metadata", {}).get("labels", {}).get(JOB_LABEL)
        if any(pod.job == label and all(map(pod.runs, images)) for pod in stale):
            change = {RESTART_ANNOTATION: mark}
            if annotated := annotated_files(template):  # It mounts only these keys.
                new = {key: files.get(key, old) for key, old in annotated.items()}
                change[FILES_ANNOTATION] = files_annotation(new)
            changes[path] = change
    return _patch(workload, changes) if changes else None


def undo_patch(workload: Manifest, previous: Mapping[str, str]) -> Manifest:
    changes = {
        path: {key: previous.get(_name(path, key)) for key in _OURS} for path in templates(workload)
    }
    return _patch(workload, changes)


def with_spec(workload: Manifest, patch: Manifest | None, fields: Mapping[str, object]) -> Manifest:
    """Return a patch that also sets these fields of the workload's spec."""
    patch = patch or _patch(workload, {})
    return patch | {"spec": {**patch.get("spec", {}), **fields}}


def _name(path: Path, key: str) -> str:
    return f"{path[-1]}:{key}"


def _patch(workload: Manifest, changes: Mapping[Path, Mapping[str, str | None]]) -> Manifest:
    # With the version, it cannot land on a template that somebody has changed meanwhile.
    patch: Manifest = {"metadata": {"resourceVersion": workload["metadata"]["resourceVersion"]}}
    for path, annotations in changes.items():
        node = patch
        for key in path:
            node = node.setdefault(key, {})
        node["metadata"] = {"annotations": annotations}
    return patch
