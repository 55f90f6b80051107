"""Chooses the GPU types that a job tunes on."""

from collections.abc import Callable

from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.tune.target import Target
from moetune_operator._kube.nodes import GPU_LABELS, Node, discover
from moetune_operator._resource.names import GPU_RESOURCES
from moetune_operator._resource.spec import Device
from moetune_operator._resource.status import Status
from moetune_operator._servers.placement import Placement
from moetune_operator._tasks.pod_specs import gpu_tolerations
from moetune_operator._tasks.state import TaskState


def choose_devices(draft: Draft, target: Target, is_done: Callable[[Device], bool]) -> list[Device]:
    """Return the job's devices, and note in the draft which were discovered or left out."""
    spec, placements = target.spec, target.placements or (Placement(),)
    if spec.devices:
        draft.update(discovered=None, left_out=None)
        return list(spec.devices)
    status, nodes, settings = draft.job.status, draft.seen.nodes.values(), draft.settings
    reachable = [node for node in nodes if any(each.fits(node) for each in placements)]

    def is_reachable(device: Device) -> bool:
        if any(node.matches(device) for node in nodes):
            return any(node.matches(device) for node in reachable)
        return any(each.allows(device.node_selector) for each in placements)

    declared = list(filter(is_reachable, settings.gpu_types))
    found, left_out = discover(reachable, gpu_tolerations(spec, settings), declared)
    if not (found or declared):
        # The server's own pool may be empty, and yet named by its selector.
        pools = (Node(each.node_labels, GPU_RESOURCES[0]) for each in target.placements)
        found = [
            device for device in discover(pools)[0] if not any(n.matches(device) for n in nodes)
        ]
    names = {device.name for device in (*declared, *found)}
    # A node that has just joined offers no GPU until its driver is ready.
    usable = [node for node in nodes if node.resource]
    absent = [
        device
        for device in status.discovered or ()
        if device.name not in names and not any(node.matches(device) for node in usable)
        if any(each.allows(device.node_selector) for each in placements)
    ]
    begun = {device.name for device in status.devices if device.job and draft.is_same_work}
    # A type that has left for good must not hold Ready back for ever, so it gets no new work.
    kept = [device for device in absent if device.name in begun or is_done(device)]
    remembered = sorted([*found, *(kept if names or kept else absent)], key=lambda d: d.name)
    names |= {device.name for device in remembered}
    left_out = [each for each in left_out if each.name not in names][:16]
    draft.update(discovered=tuple(remembered) or None, left_out=tuple(left_out) or None)
    return sorted([*declared, *remembered], key=lambda device: device.name)


def no_gpu_node(status: Status) -> TaskState:
    """Return the state of a job that has no device."""
    message = (
        "No GPU node was found that the server can use, with a resource such as "
        f"{GPU_RESOURCES[0]} and a label such as {GPU_LABELS[0]}. Add one, or name its type "
        "in a job's devices or in the chart's gpuTypes."
    )
    if status.left_out:
        message = f"{status.left_out[0].name} is left out: {status.left_out[0].reason}."
    return TaskState("Blocked", "NoGpuNode", message)
