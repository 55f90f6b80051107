"""Keeps the policy that the chart's values describe.

The chart cannot hold it, since Helm cannot install a resource together with its definition.
"""

from moetune._base.cluster_names import GROUP
from moetune._base.schema import digest
from moetune_operator._kube.client import Api
from moetune_operator._resource.names import API_VERSION, POLICY_KIND, Manifest

NAME = "default"
_WRITTEN = f"{GROUP}/from-chart"  # a digest of the values that it was last given


def keep_default_policy(api: Api, spec: Manifest | None, policies: list[Manifest]) -> bool:
    """Create, update or delete it, and return whether that changed anything.

    An edit by hand stays until the values change. Another's policy of this name is left alone.
    """
    present = next((each for each in policies if each["metadata"]["name"] == NAME), None)
    written = present and (present["metadata"].get("annotations") or {}).get(_WRITTEN)
    if (present and not written) or written == (spec and digest(spec)):
        return False
    if present and not spec:
        api.delete(POLICY_KIND, "", NAME)
        return True
    body = present or {"apiVersion": API_VERSION, "kind": POLICY_KIND, "metadata": {"name": NAME}}
    annotations = body["metadata"].get("annotations", {}) | {_WRITTEN: digest(spec)}
    body = body | {"metadata": body["metadata"] | {"annotations": annotations}, "spec": spec}
    api.replace(body) if present else api.create(body)
    return True
