"""Gives a workload its own pace back, if the job that was restarting it has been deleted.

Jobs have no finalizer, so the workload itself notes what to put back.
"""

import json
from collections.abc import Iterable
from contextlib import suppress

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune._base.cluster_names import GROUP
from moetune_operator._injection.inject import annotations_of
from moetune_operator._jobs.rollout.template import with_spec
from moetune_operator._kube.client import Api
from moetune_operator._kube.progress import pause_for
from moetune_operator._resource.names import HELD_ANNOTATION, KIND, Manifest
from moetune_operator._resource.status import Restart

_LABEL = f"{GROUP}/paced-by"  # the job's UID
_ANNOTATION = f"{GROUP}/pace"  # each changed field's value during the restart, and its own
_FIELDS = ("minReadySeconds", "progressDeadlineSeconds")


def noted(patch: Manifest, workload: Manifest, entry: Restart, job_uid: str) -> Manifest:
    """Return the patch, with a note of what it leaves changed in the workload."""
    spec, metadata = workload["spec"] | patch.get("spec", {}), patch["metadata"]
    own = entry.own_pace or {}
    pace = {
        key: [ours, own[key]] for key, ours in (entry.pace or {}).items() if spec.get(key) == ours
    }
    annotations = metadata.get("annotations", {}) | {
        _ANNOTATION: json.dumps(pace) if pace else None
    }
    is_held = (annotations_of(workload) | annotations).get(HELD_ANNOTATION)
    labels = {_LABEL: job_uid if pace or is_held else None}
    return patch | {"metadata": metadata | {"labels": labels, "annotations": annotations}}


def restore(api: Api, scopes: Iterable[str], *, may_resume: bool) -> None:
    """`may_resume` is false while any pod waits for a GPU, which a rollout would give away."""
    for scope in scopes:
        kinds = "Deployment", "StatefulSet", "DaemonSet"
        paced = [(kind, each) for kind in kinds for each in api.scan(kind, scope, _LABEL)]
        jobs = {job["metadata"]["uid"] for job in api.scan(KIND, scope)} if paced else set()
        for kind, body in paced:
            meta, is_held = body["metadata"], HELD_ANNOTATION in annotations_of(body)
            if meta["labels"][_LABEL] not in jobs and (may_resume or not is_held):
                # Its owner can write the annotation, and may be changing the workload just now.
                with suppress(DynamicApiError, KeyError, TypeError, ValueError):
                    api.patch(kind, meta["namespace"], meta["name"], _undo(body | {"kind": kind}))


def _undo(workload: Manifest) -> Manifest:
    notes = annotations_of(workload)
    pace = dict(json.loads(notes.get(_ANNOTATION, "{}")))
    own = {k: pace[k][1] for k in _FIELDS if k in pace and workload["spec"].get(k) == pace[k][0]}
    resume = pause_for(workload, False) if HELD_ANNOTATION in notes else {}
    patch = with_spec(workload, None, own | resume)
    patch["metadata"]["labels"] = {_LABEL: None}
    patch["metadata"]["annotations"] = dict.fromkeys([_ANNOTATION, HELD_ANNOTATION])
    return patch
