"""The version of moetune, and what follows from it for the reuse of results."""

import re

VERSION = "0.2.0"
EARLIER_VERSIONS = ("0.1.0",)
# The last version that changed how configs are searched, timed or validated.
_METHOD_SINCE = (0, 2, 0)


def has_current_method(tuner_version: str) -> bool:
    """Return whether a result of that version is as good as a new one, and so may be reused."""
    return tuple(map(int, re.findall(r"[0-9]{1,9}", tuner_version)[:3])) >= _METHOD_SINCE
