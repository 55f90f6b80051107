"""Reads the MoE layers from a config by the names of its fields, not by its architecture."""

from itertools import cycle

from pydantic import ValidationError

from moetune._errors import MoetuneError
from moetune._layer import Layer
from moetune._models.fields import Fields
from moetune._models.source import Description, describe
from moetune._models.weights import weight_format
from moetune._schema import explain
from moetune._shape import Activation

_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_TOP_K = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
    *("top_k_experts", "moe_top_k", "moe_topk", "moe_k"),
)
# A latent MoE projects tokens down first, so its experts are narrower than the model.
_HIDDEN = ("moe_latent_size", "routed_expert_hidden_size", "hidden_size", "d_model")
_EXPERT_WIDTH = ("moe_intermediate_size", "expert_intermediate_size")
_WIDTH = (*_EXPERT_WIDTH, "ffn_hidden_size", "intermediate_size")
_ACTIVATION = ("mlp_hidden_act", "hidden_activation", "hidden_act")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "swiglu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


def load_layers(model: str, revision: str | None = None, name: str | None = None) -> list[Layer]:
    """The distinct MoE layers of a hub model, folder or file. `name` stands for it in messages."""
    description = describe(model, revision)
    try:
        return _layers(description)
    except ValidationError as error:
        problem = f"its config is not usable: {explain(error)}"
    except MoetuneError as error:
        problem = str(error)
    raise MoetuneError(f"Cannot tune {name or model}: {problem}.")


def _layers(description: Description) -> list[Layer]:
    fields = _language_model(description)
    weights = weight_format(fields, description.quant_config)
    activation = _activation(fields)
    columns = [
        fields.sizes("the number of experts", *_EXPERTS),
        fields.sizes("the experts per token", *_TOP_K),
        fields.sizes("the hidden size", *_HIDDEN),
        fields.sizes("an expert's width", *_WIDTH),
    ]
    depth = max(map(len, columns))
    if any(len(column) not in (1, depth) for column in columns):
        raise MoetuneError("its per-layer lists differ in length")
    rows = dict.fromkeys(row[1:] for row in zip(range(depth), *map(cycle, columns), strict=False))
    layers = [
        Layer(
            experts=experts,
            top_k=top_k,
            hidden=hidden,
            intermediate=width,
            gated=activation != "relu2",
            activation=activation,
            dtype=weights.dtype,
            block_shape=weights.block_shape,
            quant_method=weights.quant_method,
        )
        for experts, top_k, hidden, width in rows
        if experts not in (0, 1)
    ]
    if not layers:
        raise _dense()
    return layers


def _language_model(description: Description) -> Fields:
    nestings = list(Fields.nestings(description.config))
    for names in (_EXPERTS, _TOP_K + _EXPERT_WIDTH):  # The second leads to the missing field.
        for fields in nestings:
            if fields.defines(*names):
                if fields.get("enable_moe_block") is False or fields.get(*_EXPERTS) == 0:
                    raise _dense()
                return fields
    if not any(fields.defines(*_HIDDEN, "model_type", "architectures") for fields in nestings):
        raise MoetuneError("it is no model config: it has no model_type and no hidden_size")
    raise _dense()


def _dense() -> MoetuneError:
    return MoetuneError("it is a dense model, with no mixture-of-experts layer")


def _activation(fields: Fields) -> Activation:
    name = fields.word(*_ACTIVATION) or "silu"  # what vLLM's layer takes when a model names none
    if name not in _ACTIVATIONS:
        raise MoetuneError(f"its activation {name[:40]!r} is none of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
