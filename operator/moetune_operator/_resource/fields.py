"""The types and checks that the fields of our resources share."""

from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field

from moetune._records.options import DURATION, seconds_of

LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
ObjectName = Annotated[str, Field(pattern=rf"^{LABEL}(\.{LABEL})*$", max_length=253)]
Key = Annotated[str, Field(pattern=r"^\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*$", max_length=253)]
Image = Annotated[str, Field(pattern=r"^[a-zA-Z0-9][-a-zA-Z0-9._:/@]*$", max_length=240)]
DeviceName = Annotated[str, Field(pattern=rf"^{LABEL}$", max_length=63)]
Url = Annotated[str, Field(pattern=r"^https?://[^\s$]+$", max_length=500)]
Strings = Annotated[dict[str, str], Field(max_length=64)]
Argument = Annotated[str, Field(max_length=4096)]


def rules(*pairs: tuple[str, str]) -> ConfigDict:
    """Declare checks for the API server to make, each a CEL expression and its message."""
    validations: Any = [{"rule": rule, "message": message} for rule, message in pairs]
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": validations})


def _is_duration(text: str) -> str:
    seconds_of(text)
    return text


Duration = Annotated[str, Field(pattern=DURATION), AfterValidator(_is_duration)]
