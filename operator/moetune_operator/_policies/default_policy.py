"""Keeps the policy that the chart's values describe.

The chart cannot hold it, since Helm cannot install a resource together with its definition.
"""

from moetune._base.cluster_names import GROUP
from moetune._base.schema import digest
from moetune_operator._kube.client import Api
from moetune_operator._policies.merge import APPLIED_ANNOTATION, applied, updated
from moetune_operator._resource.names import API_VERSION, POLICY_KIND, Manifest

NAME = "default"
_WRITTEN = f"{GROUP}/from-chart"  # a digest of the values that it was last given


def keep_default_policy(api: Api, spec: Manifest | None, policies: list[Manifest]) -> bool:
    """Create, update or delete it, and return whether that changed anything.

    A field that was set by hand stays. Another's policy of this name is left alone.
    """
    present = next((each for each in policies if each["metadata"]["name"] == NAME), None)
    notes = (present and present["metadata"].get("annotations")) or {}
    is_current = spec and notes.get(_WRITTEN) == digest(spec) and APPLIED_ANNOTATION in notes
    if is_current or not (_WRITTEN in notes if present else spec):
        return False
    if not spec:
        api.delete(POLICY_KIND, "", NAME)
        return True
    metadata = {"name": NAME, "annotations": {_WRITTEN: digest(spec), **applied(spec)}}
    wanted = {"apiVersion": API_VERSION, "kind": POLICY_KIND, "metadata": metadata, "spec": spec}
    if present:
        api.replace(updated(present, wanted))
    else:
        api.create(wanted)
    return True
