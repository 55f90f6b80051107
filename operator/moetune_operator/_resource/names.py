"""Defines the resource's API names, our labels, and the names of the objects that we make."""

import re
from typing import Any, Literal, get_args

from moetune._base.cluster_names import GROUP, OWNER_LABEL, PUBLISHED_SUFFIX
from moetune._base.schema import digest

VERSION, KIND, PLURAL = "v1alpha1", "MoeTuningJob", "moetuningjobs"
POLICY_KIND, POLICY_PLURAL = "MoeTuningPolicy", "moetuningpolicies"
API_VERSION = f"{GROUP}/{VERSION}"

JOB_LABEL = f"{GROUP}/job"  # users set it, on pods that want a job's files
DEVICE_LABEL = f"{GROUP}/device"
TASK_LABEL = f"{GROUP}/task"
OUR_LABELS = (DEVICE_LABEL, TASK_LABEL, OWNER_LABEL)
FILES_LABEL = f"{GROUP}/files"  # on the ConfigMaps that pods mount
FILES_SUFFIX = ".files"  # of their names
WITHDRAWALS = "Withdrawals"  # the owner label of those. With its capital, it is no job's name.
ADDRESS_ANNOTATION = f"{GROUP}/address"
FILES_ANNOTATION = f"{GROUP}/files"  # on a serving pod: the files that it mounts
BACKEND_KEY = "backend"  # in that annotation: the MoE backend whose flag it was given
PLUGIN_SUFFIX = ".decode.json"  # of the key of a file that only the plugin reads
IGNORE_ANNOTATION = f"{GROUP}/ignore"  # users set it to "true", on pods that no job is to select
ARGS_ANNOTATION = f"{GROUP}/args"  # users set it, where a pod does not show its server's arguments
MODEL_ANNOTATION = f"{GROUP}/model"  # users set it, to a hub name, where a pod has only a path
RESTART_ANNOTATION = f"{GROUP}/restarted-for"  # on a workload's pod template
HELD_ANNOTATION = f"{GROUP}/held"  # on a workload whose rollout moetune has paused
PLUGIN_CONTAINER = "moetune-plugin"  # the init container that brings it, and its volume

GpuResource = Literal["nvidia.com/gpu", "amd.com/gpu"]
GPU_RESOURCES: tuple[GpuResource, ...] = get_args(GpuResource)
WorkloadKind = Literal["Deployment", "StatefulSet", "DaemonSet", "LeaderWorkerSet"]

Manifest = dict[str, Any]
Key = tuple[str, str]  # namespace and name


def slug(text: str, length: int) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:length].strip("-")


def child_name(job: str, role: str, *identity: object) -> str:
    """Return a name that is short enough for a Job, whose name becomes a label of its pods."""
    return f"{slug(job, 24)}-{slug(role, 22)}-{digest(*identity, length=8)}"


def is_plugin_key(key: str) -> bool:
    return key.endswith(PLUGIN_SUFFIX)


def published_name(job: str) -> str:
    return job + PUBLISHED_SUFFIX


def variable_map_name(files: str) -> str:
    """Return the name of the ConfigMap with the folder variable, given that of the files."""
    return files if files.endswith(FILES_SUFFIX) else f"{files}.env"
