"""Names that the operator writes in a cluster, and that `moetune export` reads there."""

import re

GROUP = "moetune.dev"
OWNER_LABEL = f"{GROUP}/owner"  # we set it, on everything made for a job
PUBLISHED_SUFFIX = "-moetune"  # of the ConfigMap with a job's files
RUN_SUFFIX, RUN_KEY = ".run", "run.json"  # of a ConfigMap that records a run


def is_name(text: str) -> bool:
    return re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", text) is not None
