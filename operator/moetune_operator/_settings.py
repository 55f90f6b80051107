"""What the chart tells the operator."""

import os
from typing import Any, Self

from pydantic import Field

from moetune._schema import Resource
from moetune._version import VERSION

SETTINGS_VARIABLE = "MOETUNE_SETTINGS"


class BucketSettings(Resource):
    bucket: str = ""
    prefix: str = ""
    endpoint: str = ""
    region: str = ""


class Settings(Resource):
    tuner_image: str = f"moetune-tuner:{VERSION}"
    tuner_pull_policy: str = "IfNotPresent"
    tuner_pull_secrets: tuple[dict[str, str], ...] = ()
    tuner_resources: dict[str, dict[str, Any]] = Field(default_factory=dict)
    tuner_security_context: dict[str, Any] = Field(default_factory=dict)
    s3: BucketSettings = BucketSettings()
    # If set, pods replay the recordings in the ConfigMap of this name, and use no GPU.
    replay_config_map: str = ""

    address: str = "0.0.0.0"
    health_port: int = 8080
    webhook_port: int = 9443
    certificate_folder: str = "/etc/moetune/tls"

    @classmethod
    def from_environment(cls) -> Self:
        return cls.model_validate_json(os.environ.get(SETTINGS_VARIABLE, "{}"))
