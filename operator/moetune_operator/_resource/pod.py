"""What a job may set in its own pods."""

from typing import Annotated, Literal

from pydantic import Field

from moetune._base.schema import Resource
from moetune_operator._resource.fields import Key, ObjectName, Strings


class Toleration(Resource):
    key: str | None = None
    operator: Literal["Exists", "Equal"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = None


class Amounts(Resource):
    cpu: int | str | None = None
    memory: int | str | None = None


class Resources(Resource):
    requests: Amounts | None = None
    limits: Amounts | None = None


class SecretKey(Resource):
    name: ObjectName
    key: Key


class EnvSource(Resource):
    secret_key_ref: SecretKey


class EnvVar(Resource):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$", max_length=253)]
    value: str | None = None
    value_from: EnvSource | None = None


class NameRef(Resource):
    name: ObjectName


class Pod(Resource):
    """Settings for the job's pods. The list is closed, so that none can gain privileges."""

    tolerations: Annotated[tuple[Toleration, ...], Field(max_length=32)] = ()
    resources: Resources | None = None
    """Replaces the chart's CPU and memory for GPU pods. More CPUs compile faster."""
    labels: Strings = Field(default_factory=dict)
    annotations: Strings = Field(default_factory=dict)
    env: Annotated[tuple[EnvVar, ...], Field(max_length=64)] = ()
    """Set here the server's variables that change its choice of kernel."""
    priority_class_name: ObjectName | None = None
    runtime_class_name: ObjectName | None = None
    """For GPU pods."""
    image_pull_secrets: Annotated[tuple[NameRef, ...], Field(max_length=16)] = ()
