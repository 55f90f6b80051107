"""Tells from a server's flags alone whether it runs other layers than were tuned."""

from collections.abc import Iterable, Sequence

from moetune._base.errors import MoetuneError
from moetune._formats.arguments import Role
from moetune._kernel.serving import QUANTIZED, Quantization
from moetune._kernel.shape import Shape
from moetune._planning.flag_parser import flags_of
from moetune._planning.server_args import ServerArgs
from moetune_operator._resource.status import Layout, LoraServer


def layouts_of(shapes: Iterable[Shape]) -> tuple[Layout, ...]:
    layouts = (
        Layout(gpus=each.ranks, expert=each.remote_experts > 0, quantizations=_quantizations(each))
        for each in shapes
    )
    return tuple(dict.fromkeys(layouts))


def layout_of(args: ServerArgs | None) -> tuple[int, bool] | None:
    """Return how many GPUs share each MoE layer, and whether they divide its experts."""
    try:
        parallelism = args and args.parallelism()
    except MoetuneError:
        return None
    return (parallelism.ranks, parallelism.expert_ranks > 1) if parallelism else None


def lora_server(args: ServerArgs | None) -> LoraServer | None:
    """Return a server's LoRA set-up, or None if it cannot be told or is never tuned."""
    if not (args and (adapters := args.adapters()) and (layout := layout_of(args))):
        return None
    return LoraServer(max_loras=adapters[0], rank=adapters[1], gpus=layout[0], expert=layout[1])


def mismatch(args: ServerArgs | None, tuned: Sequence[Layout]) -> str | None:
    """Return the start of a sentence that names a flag by which the server differs, if any does."""
    if args is None or not tuned:
        return None
    if layout := layout_of(args):
        gpus, expert = layout
        if not (alike := [each for each in tuned if each.gpus == gpus]):
            sizes = " or ".join(dict.fromkeys(str(each.gpus) for each in tuned))
            flags = _words(args, Role.TENSOR, Role.DATA, Role.PREFILL_CONTEXT)
            return f"its MoE layers span {gpus} GPUs ({flags}), but the tuning is for {sizes}"
        if all(each.expert != expert for each in alike):
            flag = _words(args, Role.EXPERT, Role.EXPERT_SIZE, Role.ALL_TO_ALL)
            if expert:
                return f"it uses expert parallelism ({flag}), but the tuning does not"
            return "it does not use expert parallelism, but the tuning does"
    asked = args.overrides().quantization
    if asked in QUANTIZED and all(asked not in each.quantizations for each in tuned):
        return f"it has {_words(args, Role.QUANTIZATION)}, but the tuning is for other weights"
    return None


def _words(args: ServerArgs, *roles: Role) -> str:
    return " ".join(args.words_of(*roles)) or f"no --{flags_of(args.engine, roles[0])[0].name}"


def _quantizations(shape: Shape) -> tuple[Quantization, ...]:
    scales = shape.per_channel, bool(shape.block_shape)
    return tuple(
        name
        for name, weights in QUANTIZED.items()
        if weights.dtype == ("bfloat16" if shape.weight_bits == 16 else shape.dtype)
        # With `fp8`, a checkpoint keeps whatever scales it has.
        if name is Quantization.FP8 or (weights.per_channel, bool(weights.block_shape)) == scales
    )
