"""Provides the base classes of all typed models that are read from outside."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import to_jsonable_python


class Record(BaseModel):
    """Stored by moetune, with snake_case keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Resource(BaseModel):
    """Part of a Kubernetes resource, with camelCase keys."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    def manifest(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def explain(error: ValidationError) -> str:
    """Describe the first problem in one line, as a status or a terminal has no room for more."""
    problem = error.errors()[0]
    place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"]).lstrip(".")
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


def digest(*parts: object, length: int = 16) -> str:
    text = json.dumps(to_jsonable_python(parts), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:length]
