"""Makes random expert weights in each of the stored forms."""

from dataclasses import dataclass

import torch

from moetune._kernel.shape import Shape


@dataclass(frozen=True)
class Matrix:
    """One projection of every expert: experts x outputs x inputs."""

    values: torch.Tensor
    bias: torch.Tensor | None = None
    # One for each block of outputs x inputs.
    scales: torch.Tensor | None = None
    block: tuple[int, int] = (1, 1)
    # Unsigned values stand for their distance from a zero point, which is by default midway.
    zeros: torch.Tensor | None = None
    bits: int = 16

    def expert(self, index: int) -> torch.Tensor:
        """Return one expert's weights in float32."""
        values = self._unpack(self.values[index], 1)
        if self.scales is None:
            return values

        def spread(blocks: torch.Tensor) -> torch.Tensor:
            whole = blocks.repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)
            return whole[: values.shape[0], : values.shape[1]]

        if self.zeros is not None:
            values -= spread(self._unpack(self.zeros[index], 0))
        elif self.values.dtype == torch.uint8:
            values -= 2 ** (self.bits - 1)
        return values * spread(self.scales[index].float())

    def _unpack(self, packed: torch.Tensor, axis: int) -> torch.Tensor:
        if self.bits == 4:
            packed = torch.stack([packed & 15, packed >> 4], axis + 1).flatten(axis, axis + 1)
        return packed.float()


def input_dtype(shape: Shape) -> torch.dtype:
    return torch.float16 if shape.dtype == "float16" or shape.float16_inputs else torch.bfloat16


def static_scales(shape: Shape, up: Matrix) -> list[torch.Tensor]:
    """Return both projections' input scales, which just hold the largest input of each."""
    tops = (6, 40) if shape.static_inputs else ()
    return [torch.full((1,), top / 448, device=up.values.device) for top in tops]


def random_matrix(shape: Shape, outputs: int, inputs: int, fp8: torch.dtype, device: str) -> Matrix:
    """Return random weights, scaled so that activations stay near one."""
    experts, bits, dtype = shape.experts, shape.weight_bits, input_dtype(shape)
    bias = torch.randn(experts, outputs, dtype=dtype, device=device) / 4 if shape.bias else None
    if bits == 16:
        values = torch.empty(experts, outputs, inputs, dtype=dtype, device=device)
        return Matrix(values.normal_(std=inputs**-0.5), bias)

    def integers(*size: int) -> torch.Tensor:
        return torch.randint(256, (experts, *size), dtype=torch.uint8, device=device)

    if shape.dtype == "fp8_w8a8":
        values, spread = torch.empty(experts, outputs, inputs, dtype=fp8, device=device), 1.0
        for expert in values:  # One at a time, as all in float32 may not fit.
            expert.copy_(torch.randn(outputs, inputs, device=device))
    else:
        values, spread = integers(outputs, inputs * bits // 8), 2**bits / 12**0.5
        values = values if shape.group_size else values.view(torch.int8)

    by_row = shape.per_channel or shape.input_bits == 16
    block = shape.block_shape or (1 if by_row else outputs, shape.group_size or inputs)
    blocks = (-(-outputs // block[0]), -(-inputs // block[1]))
    # Far apart, so that a kernel that takes the wrong scale is found out.
    scales = (0.25 + 1.5 * torch.rand(experts, *blocks, device=device)) / (spread * inputs**0.5)
    zeros = integers(outputs * bits // 8, blocks[1]) if shape.zero_points else None
    return Matrix(
        values, bias, scales.to(dtype) if shape.group_size else scales, block, zeros, bits
    )


def copy_padded(target: torch.Tensor, values: torch.Tensor, halves: int) -> None:
    """Copy experts' weights into a wider tensor. Of two halves, each is padded with zeros."""
    target.zero_()
    for room, part in zip(target.chunk(halves, 1), values.chunk(halves, 1), strict=True):
        room[tuple(map(slice, part.shape))] = part
