"""Carries the configs of a server's draft model along with those of its own model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moetune._formats.arguments import Role
from moetune._planning.server_args import ServerArgs


def draft_files(name: str, files: Mapping[str, Any]) -> dict[str, Any]:
    """Return a draft model's configs by their paths inside the folder of the server's model."""
    return {f"{_folder(name)}/{file}": content for file, content in files.items()}


def with_local_draft(
    args: ServerArgs, files: Mapping[str, Any], folder: str = "."
) -> ServerArgs | None:
    """Point the arguments to the draft's configs in `folder`. Return None if `files` lack them."""
    name, folders = args.draft_model, {path.partition("/")[0] for path in files}
    if name is None or (name and _folder(name) not in folders):
        return None
    return args.with_values({Role.DRAFT_MODEL: f"{folder}/{_folder(name)}"}) if name else args


def without_speculation(args: ServerArgs) -> ServerArgs:
    kept = {name: value for name, value in args.values.items() if not name.startswith("spec")}
    return replace(args, values=kept)


def _folder(name: str) -> str:
    # Where no method is given, older versions of vLLM take it from the draft's name.
    return "draft-" + re.sub(r"[^-\w]", "_", name, flags=re.ASCII)[-200:]
