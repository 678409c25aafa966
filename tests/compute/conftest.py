import pytest
import torch


@pytest.fixture
def noise(monkeypatch):
    """Before 2.13, torch's compiler may swap two draws, so there all draws give the same."""
    if torch.__version__ < "2.13":
        monkeypatch.setattr(torch, "randn_like", fixed_noise)


def fixed_noise(x):
    return (1.7 * torch.arange(x.numel(), device=x.device).view(x.shape)).sin()
