"""Real Ray and a real GPU: LoRA and the other backends."""

from dataclasses import replace

from moetune import Shape, tune

SMALL = Shape(experts=32, top_k=4, hidden=1024, intermediate=512)
FP8 = replace(SMALL, dtype="fp8_w8a8", per_channel=True, quant_method="compressed-tensors")
SPLIT = replace(SMALL, hidden=2048, remote_experts=32, ranks=2)
HOW = {"tokens": [1, 48, 512], "effort": "quick"}


def test_lora_is_tuned_in_both_layouts_and_under_expert_parallelism():
    shapes = [replace(SMALL, joined_lora=True), SPLIT]
    whole, split = tune(shapes, max_loras=[4], lora_ranks=[8, 256], **HOW).shapes
    for lora in (*whole.lora, *split.lora):
        print(lora.adapters, lora.rows)
        assert all(row.unfiled_us for row in lora.rows)
    assert all(row.plugin_us for row in whole.lora[0].rows)
    assert not any(row.plugin_us for row in split.lora[0].rows)


def test_cutlass_and_the_permute_kernels_are_timed():
    split = replace(FP8, experts=16, remote_experts=16, ranks=2)
    for part in tune([FP8, split], compare_backends=True, **HOW).shapes:
        print(part.standings)
        assert "cutlass" in part.standings.times
        assert list(part.standings.permutes) == HOW["tokens"]
