"""Starts the whole engine, makes one fault at a time in its weights, and checks its outputs."""

import json
import sys
from pathlib import Path

import torch

from moetune._worker.vllm.start import start_server

model, server, sizes = sys.argv[1], start_server(), [1, 16, 4096]
limits = {"enforce_eager": True, "max_model_len": 4096, "max_num_batched_tokens": 4096}
server.start(model, json.loads(sys.argv[2]) | limits)
(layers,) = server._llm.apply_model(lambda whole: whole.model.layers)
first, last = (layers[index].mlp.experts.routed_experts for index in (0, -1))
FAULTS = {
    "nothing": (first.w2_weight, lambda same: None),
    "one expert of the last layer": (last.w2_weight, lambda down: down[77].copy_(down[78])),
    "gate and up": (first.w13_weight, lambda up: up.copy_(torch.cat(up.chunk(2, 1)[::-1], 1))),
    "one expert's scales": (last.w2_weight_scale, lambda scales: scales[77].mul_(2)),
    "one gate row's scale": (first.w13_weight_scale, lambda scales: scales[77, 5].mul_(2)),
    "one up row's scale": (first.w13_weight_scale, lambda scales: scales[77, 800].mul_(2)),
    "one down row's scale": (first.w2_weight_scale, lambda scales: scales[77, 5].mul_(2)),
}
server.save_outputs(f"{model}/outputs", sizes)
errors = {}
with torch.inference_mode():
    for name, (parameter, spoil) in FAULTS.items():
        right = parameter.data.clone()
        spoil(parameter.data)
        errors[name] = server.compare_outputs(f"{model}/outputs", sizes)
        parameter.data.copy_(right)
Path(model, "errors.json").write_text(json.dumps(errors))
