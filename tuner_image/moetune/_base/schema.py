"""Provides the base classes of all typed models that are read from outside."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    Json,
    TypeAdapter,
    ValidationError,
)
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, to_jsonable_python

from moetune._base.errors import MoetuneError
from moetune._base.files import check_value_count

_JSON = TypeAdapter[Any](Annotated[Json[Any], BeforeValidator(check_value_count)])
_MAX_ERRORS = 1000


def _fail_fast(schema: Any) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "dict"):
            schema["fail_fast"] = True
        _fail_fast([value for key, value in schema.items() if key not in ("default", "metadata")])
    elif isinstance(schema, list):
        for each in schema:
            _fail_fast(each)


class Model(BaseModel):
    """A model that is cheap to refuse: each list and mapping stops at its first bad item."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _fail_fast(schema)
        return schema

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        # In two steps, since each error of `model_validate_json` has its own copy of the input.
        return cls.model_validate(_JSON.validate_python(text))


class Record(Model):
    """Stored by moetune, with snake_case keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Resource(Model):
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
    if error.error_count() > _MAX_ERRORS:  # pydantic can only describe all of them together.
        return f"it has {error.error_count():,} unknown keys or surplus values"
    problem = error.errors()[0]
    place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"]).lstrip(".")
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place[:200]}: {message}" if place else message


@contextmanager
def explained(start: str) -> Iterator[None]:
    """Turn a failed validation into an error for the user, whose message begins with `start`."""
    try:
        yield
    except ValidationError as error:
        raise MoetuneError(f"{start} {explain(error)}.") from None


@contextmanager
def not_copied() -> Iterator[None]:
    """Sum up very many errors inside a validator, since pydantic would copy each on its way out."""
    try:
        yield
    except ValidationError as error:
        if error.error_count() <= _MAX_ERRORS:
            raise
        raise ValueError(explain(error)) from None


def digest(*parts: object, length: int = 16) -> str:
    text = json.dumps(to_jsonable_python(parts), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:length]
