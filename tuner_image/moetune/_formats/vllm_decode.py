"""Writes version 1 of the plugin's file, so that a stored run keeps its files."""

import hashlib
import json
import re

from moetune._plugin.table import Table


def file_name(table: Table) -> str:
    layer = hashlib.sha256(json.dumps(_layer(table)).encode()).hexdigest()[:8]
    device = re.sub(r"[\s/]+", "_", table.device_name)
    return f"moetune-decode,{table.layer},{layer},device_name={device}.json"


def file_text(table: Table) -> str:
    tokens: dict[int, dict[str, dict[str, int]]] = {}
    for each in table.ranges:
        for name, value in each.parameters.items():
            side, _, key = name.partition(".")
            tokens.setdefault(each.first, {}).setdefault(side, {})[key] = value
    content = {"device_name": table.device_name, "layer": _layer(table), "tokens": tokens}
    return json.dumps({"format_version": 1} | content, indent=1) + "\n"


def _layer(table: Table) -> dict[str, object]:
    return dict(list(table.layer._asdict().items())[:8])
