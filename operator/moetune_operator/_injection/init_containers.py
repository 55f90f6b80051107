"""What moetune's init containers have in common."""

from moetune_operator._resource.names import Manifest

PAYLOAD = "/opt/moetune"  # in the tuner's image, and in the plugin's
LOCKED_DOWN = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
_AMOUNTS = ("cpu", "memory", "ephemeral-storage")


def resources_like(server: Manifest) -> Manifest:
    """Return the server's own CPU and memory, with which a pod's total and QoS class stay."""
    resources = {
        kind: {name: amount for name, amount in amounts.items() if name in _AMOUNTS}
        for kind, amounts in server.get("resources", {}).items()
        if kind in ("requests", "limits")
    }
    return {kind: amounts for kind, amounts in resources.items() if amounts}
