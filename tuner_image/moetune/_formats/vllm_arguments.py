"""Lists vLLM's flags and variables that bear on its MoE layer."""

from moetune._formats.arguments import Arguments, Flag, Kind, Role

_CONFIG_SIZES = (
    *("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"),
    *("moe_intermediate_size", "intermediate_size", "hidden_size"),
)
_CONFIG_SECTIONS = ("architectures", "model_type", "quantization_config")

ARGUMENTS = Arguments(
    modules=(
        *("vllm.entrypoints.openai.api_server", "vllm.entrypoints.api_server"),
        *("vllm.entrypoints.cli.main", "dynamo.vllm"),
    ),
    flags=(
        Flag("model", Role.MODEL, Kind.PATH),
        Flag("revision", Role.REVISION, Kind.PATH),
        Flag("tensor-parallel-size", Role.TENSOR, Kind.NUMBER, "1", ("tp",)),
        Flag("data-parallel-size", Role.DATA, Kind.NUMBER, "1", ("dp",)),
        Flag("prefill-context-parallel-size", Role.PREFILL_CONTEXT, Kind.NUMBER, "1", ("pcp",)),
        Flag("enable-expert-parallel", Role.EXPERT, Kind.SWITCH, aliases=("ep",)),
        Flag("enable-eplb", Role.BALANCING, Kind.SWITCH),
        Flag("eplb-config.num_redundant_experts", Role.REDUNDANT_EXPERTS, Kind.NUMBER, "0"),
        Flag("dtype", Role.DTYPE, Kind.WORD, "auto"),
        Flag("quantization", Role.QUANTIZATION, Kind.WORD, aliases=("q",)),
        Flag("quantization-config.moe", Role.QUANTIZATION, Kind.WORD),
        Flag("moe-backend", Role.MOE_BACKEND, Kind.WORD, "auto"),
        Flag("kernel-config.moe_backend", Role.MOE_BACKEND, Kind.WORD, "auto"),
        Flag("all2all-backend", Role.ALL_TO_ALL, Kind.WORD),
        Flag("spec-method", Role.DRAFT, Kind.WORD),
        Flag("spec-tokens", Role.OTHER, Kind.NUMBER),
        Flag("speculative-config.method", Role.DRAFT, Kind.WORD),
        Flag("speculative-config.num_speculative_tokens", Role.OTHER, Kind.NUMBER),
        Flag("speculative-config.moe_backend", Role.OTHER, Kind.WORD),
        Flag("model-impl", Role.OTHER, Kind.WORD, "auto"),
        Flag("enable-lora", Role.LORA, Kind.SWITCH),
        Flag("enable-tower-connector-lora", Role.LORA, Kind.SWITCH),
        Flag("fully-sharded-loras", Role.UNTIMED_LORA, Kind.SWITCH),
        Flag("enable-moe-shared-loras", Role.UNTIMED_LORA, Kind.SWITCH),
        Flag("enable-mixed-moe-lora-format", Role.UNTIMED_LORA, Kind.SWITCH),
        Flag("max-loras", Role.MAX_LORAS, Kind.NUMBER, "1"),
        Flag("max-lora-rank", Role.LORA_RANK, Kind.NUMBER, "16"),
        Flag("max-expert-lora-rank", Role.EXPERT_LORA_RANK, Kind.NUMBER),
        Flag("max-num-batched-tokens", Role.TOKEN_LIMIT, Kind.NUMBER),
        Flag("port", Role.PORT, Kind.NUMBER, "8000"),
        *(Flag(f"hf-overrides.{key}", Role.CONFIG, Kind.NUMBER) for key in _CONFIG_SIZES),
        *(Flag(f"hf-overrides.{key}", Role.CONFIG, Kind.OPAQUE) for key in _CONFIG_SECTIONS),
        Flag("hf-config-path", Role.CONFIG, Kind.OPAQUE),
        Flag("config", Role.FILE, Kind.OPAQUE),
    ),
    json_aliases=(("sc", "speculative-config"),),
    variables=(
        *("VLLM_BATCH_INVARIANT", "VLLM_TRITON_USE_TD"),
        *("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM", "VLLM_USE_DEEP_GEMM_E8M0"),
        *("VLLM_ROCM_USE_AITER", "VLLM_ROCM_USE_AITER_MOE", "VLLM_ROCM_MOE_PADDING"),
        *("VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS", "VLLM_KIMI_K3_HYBRID_EP_MOE"),
        *("VLLM_USE_FLASHINFER_MOE_INT4", "VLLM_FP8_MOE_REQUANT"),
        # Older versions have these in place of flags.
        *("VLLM_ALL2ALL_BACKEND", "VLLM_USE_FLASHINFER_MOE_FP8", "VLLM_USE_FLASHINFER_MOE_FP16"),
    ),
    no_files_variable="VLLM_BATCH_INVARIANT",
)
