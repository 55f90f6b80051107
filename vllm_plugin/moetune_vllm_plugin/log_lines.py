"""What the plugin writes to a server's log. The operator and `moetune verify` look for these.

A server may log both lines, since a model can have MoE layers of several kinds.
"""

import functools
import logging

ANY = "moetune's plugin "  # Each of its lines has this, and the first comes as vLLM loads it.
SERVES = "moetune's plugin serves "  # Then come a layer, and the token counts of each kernel.
STANDS_ASIDE = "moetune's plugin stands aside: "  # Then comes the reason.


@functools.cache
def log_once(line: str) -> None:
    """Log a line the first time only, since most of a model's layers are alike."""
    level = logging.WARNING if line.startswith(STANDS_ASIDE) else logging.INFO
    logging.getLogger("vllm.moetune").log(level, "%s", line)
