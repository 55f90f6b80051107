"""Random LoRA adapters for a shape, and what they add in plain float32 torch."""

from dataclasses import replace

import torch

from moetune._kernel.setup import BenchmarkSpec
from moetune._worker.gpu.reference import worst_error
from moetune._worker.gpu.workload import Batch, Traffic

Factors = tuple[torch.Tensor, ...]  # one for each slice: adapters x experts x outputs x inputs


class LoraWorkload:
    def __init__(self, spec: BenchmarkSpec, device: str) -> None:
        assert spec.adapters is not None
        traffic, shape, (count, rank) = Traffic(spec, device), spec.shape, spec.adapters
        dtype = traffic.dtype

        def factors(slices: int, outputs: int, inputs: int) -> Factors:
            size = (count, shape.experts, outputs, inputs)
            empty = (torch.empty(size, dtype=dtype, device=device) for _ in range(slices))
            return tuple(each.normal_(std=inputs**-0.5) for each in empty)

        slices = shape.lora_slices
        self.up_a = factors(slices, rank, shape.hidden)
        self.up_b = factors(slices, shape.up_width // slices, rank)
        self.down_a = factors(1, rank, shape.intermediate)
        self.down_b = factors(1, shape.hidden, rank)
        rows = spec.max_tokens * shape.top_k
        self.inner = torch.randn(rows, shape.intermediate, dtype=dtype, device=device)

        def served(batch: Batch, *, mixed: bool) -> Batch:
            owners = torch.randint(count, batch.inputs.shape[:1], dtype=torch.int32, device=device)
            return replace(batch, adapters=owners if mixed else owners[:1].repeat(len(owners)))

        # The extremes: tokens spread over all experts and adapters, and crowded on a few and one.
        self.routings = [
            [served(batch, mixed=index == 0) for batch in batches]
            for index, batches in enumerate(traffic.routings)
        ]
        self.uneven = served(traffic.uneven, mixed=True)


class LoraReference:
    """Computes what LoRA adds to both projections, each summed over a token's experts."""

    tolerance = 0.03

    def __init__(self, workload: LoraWorkload) -> None:
        self.batch = batch = workload.uneven
        assert batch.adapters is not None
        tokens, top_k = batch.expert_ids.shape
        inner = workload.inner.view(tokens, top_k, -1)
        widths = (len(workload.up_b) * workload.up_b[0].shape[2], workload.down_b[0].shape[2])
        self._up, self._down = (inner.new_zeros(tokens, n, dtype=torch.float32) for n in widths)
        for expert in range(workload.up_a[0].shape[1]):
            rows, slots = torch.where(batch.expert_ids == expert)
            owners, x = batch.adapters[rows], batch.inputs[rows]
            pairs = zip(workload.up_a, workload.up_b, strict=True)
            up = [_added(x, owners, a[:, expert], b[:, expert]) for a, b in pairs]
            self._up.index_add_(0, rows, torch.cat(up, dim=-1))
            a, b = workload.down_a[0][:, expert], workload.down_b[0][:, expert]
            down = _added(inner[rows, slots], owners, a, b)
            self._down.index_add_(0, rows, down * batch.expert_weights[rows, slots, None])

    def error(self, output: tuple[torch.Tensor, torch.Tensor]) -> float:
        up, down = (each.sum(dim=1, dtype=torch.float32) for each in output)
        return max(worst_error(up, self._up), worst_error(down, self._down))


def _added(x: torch.Tensor, owners: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Apply each row's adapter. All are applied and the others zeroed, which spares a loop."""
    own = owners[:, None] == torch.arange(len(a), device=x.device)
    low = torch.einsum("ti,lri->tlr", x.float(), a.float()) * own[..., None]
    return torch.einsum("tlr,lor->to", low, b.float())
