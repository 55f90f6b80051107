"""Reads the settings that the chart gives the operator."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from moetune._base.schema import Resource
from moetune._base.version import VERSION
from moetune_operator._resource.spec import Apply, Device

SETTINGS_VARIABLE = "MOETUNE_SETTINGS"


class BucketSettings(Resource):
    bucket: str = ""
    prefix: str = ""
    endpoint: str = ""
    region: str = ""


class HubSettings(Resource):
    endpoint: str = ""
    proxy: str = ""
    ca_bundle: str = ""


class Timers(Resource):
    """In seconds. The chart leaves them alone, and tests shorten them."""

    webhook_lag: float = 3  # from a new status until the webhook is taken to have seen it
    restart_poll: float = 5  # between looks at a restart that is under way
    restart_retry: float = 20  # between looks at a restart that cannot begin
    missing_job: float = 3  # for a job that is applied a moment after its pods
    policy_gather: float = 1  # for one reconcile to take a whole burst of changes
    namespaces: float = 15  # between polls, since a confined operator may not watch them
    departure: float = 20  # for a workload that is deleted and applied again
    certificate: float = 10
    max_backoff: float = 30  # between tries of a reconcile that fails
    admission: float = 60  # between dry runs of a pod with the plugin
    sweep: float = 600  # between looks for files that no pod mounts any more
    resync: float = 600


class Settings(Resource):
    namespace: str = "moetune"  # the operator's own
    watch_namespaces: tuple[str, ...] = ()  # all, if empty
    trusted_images: tuple[str, ...] = ()
    gpu_types: tuple[Device, ...] = ()
    max_gpus: Annotated[int, Field(ge=1)] = 4
    patience_seconds: int = 300
    may_restart: bool = True
    max_restarts: Annotated[int, Field(ge=1)] = 3  # workloads at once
    default_policy: dict[str, Any] | None = None  # the spec of a policy to keep in place
    read_logs: bool = True
    allow_kernels: bool = False
    allow_decode_kernel: bool = False  # that kernel alone

    tuner_image: str = f"moetune-tuner:{VERSION}"
    plugin_image: str = f"moetune-plugin:{VERSION}"
    tuner_pull_policy: str = "IfNotPresent"
    tuner_pull_secrets: tuple[dict[str, str], ...] = ()
    tuner_resources: dict[str, dict[str, Any]] = Field(default_factory=dict)
    tuner_security_context: dict[str, Any] = Field(default_factory=dict)
    tuner_tolerations: tuple[dict[str, Any], ...] = ()
    tuner_labels: dict[str, str] = Field(default_factory=dict)
    tuner_priority_class: str = ""
    tuner_deadline_seconds: int = 4 * 3600
    hub: HubSettings = HubSettings()
    s3: BucketSettings = BucketSettings()
    # If set, pods replay the recordings in the ConfigMap of this name, and use no GPU.
    replay_config_map: str = ""

    # If set, the controller keeps a certificate for the webhook of this name.
    certificate_for: str = ""

    timers: Timers = Timers()
    lease_name: str = "moetune"
    log_format: Literal["json", "text"] = "json"
    address: str = "0.0.0.0"
    health_port: int = 8080
    metrics_port: int = 9090
    webhook_port: int = 9443
    certificate_folder: str = "/etc/moetune/tls"

    def consented(self, apply: Apply) -> Apply:
        """Return what a job applies, without the kernels that the chart does not allow."""
        decode = apply.plugin and (self.allow_kernels or self.allow_decode_kernel)
        kernels = apply.kernels and self.allow_kernels
        return apply.model_copy(
            update={"kernels": kernels, "decode_kernel": decode and not kernels}
        )

    @classmethod
    def from_environment(cls) -> Self:
        return cls.model_validate_json(os.environ.get(SETTINGS_VARIABLE, "{}"))
