"""Names that the operator writes in a cluster, and that `moetune export` reads there."""

import re

from moetune._base.errors import MoetuneError

GROUP = "moetune.dev"
OWNER_LABEL = f"{GROUP}/owner"  # we set it, on everything made for a job
PUBLISHED_SUFFIX = "-moetune"  # of the ConfigMap with a job's files
RUN_SUFFIX, RUN_KEY = ".run", "run.json"  # of a ConfigMap that records a run


def check_names(*names: str | None) -> None:
    """Raise unless each given name is valid, since names become parts of API paths."""
    for name in names:
        if name is not None and not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", name):
            raise MoetuneError(f"{name[:80]!r} is no name in Kubernetes.")
