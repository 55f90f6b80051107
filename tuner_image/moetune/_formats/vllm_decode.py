"""The name and form of the file that tells the plugin where to use the decode kernel."""

import hashlib
import json
import re
from collections.abc import Mapping

from moetune._kernel.decode_config import DecodeConfig, layer_of
from moetune._kernel.shape import Shape

PREFIX = "moetune-decode,"
ACTIVE = "moetune's decode kernel is active for "  # in the log


def file_name(shape: Shape, device_name: str) -> str:
    """Return a name that vLLM never looks for. The plugin goes by the file's content."""
    layer = hashlib.sha256(json.dumps(layer_of(shape)).encode()).hexdigest()[:8]
    device = re.sub(r"[\s/]+", "_", device_name)
    return f"{PREFIX}E={shape.experts},N={shape.intermediate},{layer},device_name={device}.json"


def file_text(shape: Shape, device_name: str, table: Mapping[int, DecodeConfig]) -> str:
    content = {
        "format_version": 1,
        "device_name": device_name,
        "layer": layer_of(shape),
        "tokens": {count: table[count].settings() for count in sorted(table)},
    }
    return json.dumps(content, indent=1) + "\n"
