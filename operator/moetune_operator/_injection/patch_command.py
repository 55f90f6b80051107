"""Prints the webhook's change as a JSON patch, for clusters that forbid webhooks."""

import copy
import sys
from typing import get_args

import jsonpatch

from moetune._base import kubernetes
from moetune._base.cluster_names import check_names
from moetune._base.errors import MoetuneError
from moetune_operator._injection.inject import annotations_of, inject
from moetune_operator._kube.client import Api, as_user, plural
from moetune_operator._kube.workloads import templates
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import JOB_LABEL, KIND, Manifest, WorkloadKind

_KINDS = {name: kind for kind in get_args(WorkloadKind) for name in (kind.lower(), plural(kind))}
_KINDS |= {
    "deploy": "Deployment",
    "sts": "StatefulSet",
    "ds": "DaemonSet",
    "lws": "LeaderWorkerSet",
}


def patch_for(target: str, job: str | None, namespace: str | None) -> list[Manifest]:
    """Return the patch for a workload, which `target` names as KIND/NAME."""
    word, _, name = target.partition("/")
    if (kind := _KINDS.get(word.lower().partition(".")[0])) is None or not name:
        kinds = ", ".join(get_args(WorkloadKind))
        raise MoetuneError(f"Name a workload as KIND/NAME. The kinds are {kinds}.")
    check_names(name, job, namespace)
    with as_user():
        api, namespace = Api(), namespace or kubernetes.current_namespace()
        if (workload := api.get(kind, namespace, name)) is None:
            raise MoetuneError(f"There is no {kind} {name} in the namespace {namespace}.")
        job = job or _labelled_job(workload)
        return build_patch(workload, job, api.get(KIND, namespace, job))


def build_patch(workload: Manifest, name: str, job: Manifest | None) -> list[Manifest]:
    status = TuningJob.of(job).status if job else None
    patched, guards, warnings = copy.deepcopy(workload), [], []
    for path, template in templates(patched).items():
        injection = inject(template["spec"], name, status, annotations_of(template))
        injection.apply_to(template)
        warnings += injection.warnings
        if injection.files:
            template["metadata"].setdefault("labels", {})[JOB_LABEL] = name
        # The files are for these images alone, so a saved patch must fail after an upgrade.
        for index, container in enumerate(template["spec"]["containers"]):
            pointer = "/".join(["", *path, "spec", "containers", str(index), "image"])
            guards.append({"op": "test", "path": pointer, "value": container.get("image")})
    changes = list(jsonpatch.make_patch(workload, patched))
    if warnings and not changes:
        raise MoetuneError(f"There is nothing to mount: {warnings[0].partition(': ')[2]}")
    for warning in warnings:
        print(warning, file=sys.stderr)
    return guards + changes


def _labelled_job(workload: Manifest) -> str:
    for template in templates(workload).values():
        if name := template.get("metadata", {}).get("labels", {}).get(JOB_LABEL):
            return str(name)
    raise MoetuneError(f"Its pods have no label {JOB_LABEL}, so name the job with --job.")
