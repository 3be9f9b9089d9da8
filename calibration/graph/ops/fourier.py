"""Fourier transforms. A last axis of size 1 holds real numbers, and one of size 2 complex ones."""

import torch
from torch import Tensor

from calibration.graph.ops.registry import Node, Registry

operators = Registry()


@operators.add("DFT")
def dft(node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    dim = node.argument("axis", axis, 1 if node.opset < 20 else -2) % x.ndim
    size = None if length is None else int(length.item())
    if node.get("inverse") and node.get("onesided"):
        real: Tensor = torch.fft.irfft(_numbers(x), size, dim)
        return real[..., None]
    forward = torch.fft.rfft if node.get("onesided") else torch.fft.fft
    transform = torch.fft.ifft if node.get("inverse") else forward
    return torch.view_as_real(transform(_numbers(x), size, dim).resolve_conj())


@operators.add("STFT")
def stft(
    node: Node, x: Tensor, hop: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    signal = _numbers(x) if x.ndim == 3 else x
    if window is None:
        window = torch.ones(signal.shape[1] if length is None else int(length.item()))
    frames = signal.unfold(1, len(window), int(hop.item())) * window
    transform = torch.fft.rfft if node.get("onesided", 1) else torch.fft.fft
    return torch.view_as_real(transform(frames))


def _numbers(x: Tensor) -> Tensor:
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])
