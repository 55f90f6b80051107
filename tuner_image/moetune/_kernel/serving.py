"""The server's flags that change how a checkpoint's weights are held."""

from enum import StrEnum

from moetune._base.schema import Resource
from moetune._kernel.layer import Weights


class ServedDtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class Quantization(StrEnum):
    AUTO = "auto"
    NONE = "none"
    FP8 = "fp8"
    FP8_PER_TENSOR = "fp8_per_tensor"
    FP8_PER_CHANNEL = "fp8_per_channel"
    FP8_PER_BLOCK = "fp8_per_block"
    INT8_W8A8 = "int8_w8a8"
    INT8_W8A16 = "int8_w8a16"
    INT4_W4A16 = "int4_w4a16"


QUANTIZED = {
    Quantization.NONE: Weights(),
    Quantization.FP8: Weights(dtype="fp8_w8a8"),
    Quantization.FP8_PER_TENSOR: Weights(dtype="fp8_w8a8"),
    Quantization.FP8_PER_CHANNEL: Weights(dtype="fp8_w8a8", per_channel=True),
    Quantization.FP8_PER_BLOCK: Weights(dtype="fp8_w8a8", block_shape=(128, 128)),
    Quantization.INT8_W8A8: Weights(dtype="int8_w8a8", per_channel=True),
    Quantization.INT8_W8A16: Weights(dtype="int8_w8a16"),
    Quantization.INT4_W4A16: Weights(dtype="int4_w4a16", group_size=128),
}


class Overrides(Resource):
    dtype: ServedDtype = ServedDtype.AUTO
    """The server's --dtype. Auto is the checkpoint's."""
    quantization: Quantization = Quantization.AUTO
    """How the server holds the experts. Auto is as the checkpoint says."""
    fuse_shared_experts: bool | None = None
    """For SGLang. False is its --disable-shared-experts-fusion. The default is its own choice."""
