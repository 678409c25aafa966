"""A running mean and variance, which models keep for their observations and their returns."""

import torch
from torch import Tensor, nn


class RunningMoments(nn.Module):
    """The statistics of every row seen, as buffers. Before the first row they are 0 and 1."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, rows: Tensor) -> None:
        """Merge in `[rows, *shape]`, by the pairwise formula of Chan, Golub and LeVeque."""
        rows = rows.double()
        share = len(rows) / (self.count + len(rows))
        mean = rows.mean(0)
        shift = mean - self.mean
        self.variance.lerp_((rows - mean).square().mean(0), share)
        self.variance.add_(shift.square() * share * (1 - share))
        self.mean.add_(shift * share)
        self.count.add_(len(rows))

    def scale(self) -> Tensor:
        """One over the standard deviation."""
        return (self.variance + 1e-8).rsqrt()
