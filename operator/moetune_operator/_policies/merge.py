"""Updates a spec that others may edit too, by a three-way merge as `kubectl apply` does.

The object's annotation holds what moetune last asked for. A field that differs from that was set
by someone else, and stays. Setting it back to that value hands it back to moetune.
"""

import json
from contextlib import suppress
from typing import Any

from moetune._base.cluster_names import GROUP
from moetune_operator._resource.names import KIND, Manifest
from moetune_operator._resource.policy import PolicySpec
from moetune_operator._resource.spec import Spec

APPLIED_ANNOTATION = f"{GROUP}/last-applied"
_MAPS = {"labels", "annotations"}


def applied(spec: Manifest) -> dict[str, str]:
    return {APPLIED_ANNOTATION: json.dumps(spec, sort_keys=True, separators=(",", ":"))}


def updated(present: Manifest, wanted: Manifest) -> Manifest:
    """Return a job or policy as it is `wanted`, except in the fields that someone else has set."""
    theirs, ours = present["metadata"], wanted["metadata"]
    # Without the annotation, any difference in an edited object may be someone else's.
    last = present["spec"] if theirs.get("generation") == 1 else wanted["spec"]
    with suppress(ValueError, TypeError, RecursionError):
        last = dict(json.loads((theirs.get("annotations") or {}).get(APPLIED_ANNOTATION, "")))
    defaults = Spec() if wanted["kind"] == KIND else PolicySpec()
    spec, last = _merge(present["spec"], last, wanted["spec"], defaults.manifest())
    maps = {key: (theirs.get(key) or {}) | ours[key] for key in ours.keys() & _MAPS}
    maps["annotations"] |= applied(last)
    return present | {"metadata": theirs | ours | maps, "spec": spec}


def _merge(present: Any, last: Any, wanted: Any, default: Any) -> tuple[Any, Any]:
    """Return a field's new value, and what to remember as asked for. None is an absent field."""
    values = present, last, wanted, default
    if {type(each) for each in values if each is not None} == {dict}:
        parts = [each or {} for each in values]
        keys = {key for part in parts[:3] for key in part}
        both = {key: _merge(*(part.get(key) for part in parts)) for key in keys}
        new, last = ({k: v[i] for k, v in both.items() if v[i] is not None} for i in (0, 1))
        return (new or None, last or None) if wanted is None else (new, last)
    # The API server fills in defaults, which are nobody's edit.
    has, had, wants = (default if each is None else each for each in values[:3])
    if has == had:
        return present if has == wants else wanted, wanted
    # An edit must still show as one after moetune has asked for the same value for a while.
    return present, last if has == wants else wanted
