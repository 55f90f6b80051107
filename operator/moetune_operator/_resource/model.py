"""Where a job's model comes from."""

from typing import Annotated

from pydantic import Field

from moetune._base.schema import Resource
from moetune._kernel.layer import Layer
from moetune_operator._resource.fields import Key, ObjectName, Url, rules

_STEP = r"[^/.][^/]*|\.[^/.][^/]*"  # of a path: anything but . and ..


class ConfigMapRef(Resource):
    name: ObjectName
    key: Key = "config.json"


class SecretRef(Resource):
    name: ObjectName
    key: Key = "token"
    optional: bool | None = None
    """Whether to go on without a token if the Secret or its key does not exist."""


class CaRef(Resource):
    name: ObjectName
    key: Key = "ca.crt"


class Hub(Resource):
    """How to reach the hub. The default is the chart's."""

    endpoint: Url | None = None
    """A mirror."""
    proxy: Url | None = None
    ca_config_map_ref: CaRef | None = None
    """One more certificate authority to trust, in PEM."""


class Claim(Resource):
    name: ObjectName
    path: Annotated[str, Field(pattern=rf"^/?(({_STEP})(/({_STEP}))*/?)?$", max_length=1024)] = ""
    """The model's folder on the volume."""
    reuse_tuned: bool = False
    """Mount it in the GPU pods too, which then reuse what `moetune export` has left there."""


class InlineShape(Layer):
    """The MoE layer of the whole model, before any parallelism."""

    model_config = rules(
        ("self.topK <= self.experts", "topK cannot be more than experts"),
        ("self.dtype == 'fp8_w8a8' || !has(self.blockShape)", "blockShape needs dtype fp8_w8a8"),
    )


class Model(Resource):
    """Where the model's shape comes from. The default is the server's own model."""

    model_config = rules(
        (
            "[has(self.name), has(self.claim), has(self.configMapRef), has(self.shape)]"
            ".exists_one(x, x)",
            "give exactly one of name, claim, configMapRef and shape",
        ),
        (
            "has(self.name) || !(has(self.revision) || has(self.tokenSecretRef) || has(self.hub))",
            "revision, tokenSecretRef and hub need name",
        ),
    )

    name: Annotated[str, Field(pattern=r"^\w[-.\w]*(/\w[-.\w]*)?$", max_length=200)] | None = None
    """A model on the Hugging Face hub."""
    revision: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Its branch, tag or commit."""
    token_secret_ref: SecretRef | None = None
    """A hub token, for a gated or private model."""
    hub: Hub | None = None
    claim: Claim | None = None
    """A PersistentVolumeClaim that holds the model. It is mounted read-only."""
    config_map_ref: ConfigMapRef | None = None
    """A ConfigMap that holds the model's config.json."""
    shape: InlineShape | None = None

    def __str__(self) -> str:
        if self.shape:
            return f"E={self.shape.experts},N={self.shape.intermediate}"
        if self.claim:
            return f"pvc/{self.claim.name}/{self.claim.path.strip('/')}".rstrip("/")
        return f"configmap/{self.config_map_ref.name}" if self.config_map_ref else str(self.name)
