import pytest
import torch

from anygemm._api.matmul import default_dispatcher
from anygemm.torch._layers import costs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def small_layers_are_ours(monkeypatch):
    """The tests' layers are tiny, and some would be left to PyTorch."""
    monkeypatch.setattr(costs, "can_win", lambda *_: True)
    monkeypatch.setattr(costs, "gains_nothing", lambda *_: False)
    default_dispatcher.shortcuts.clear()
    yield
    default_dispatcher.shortcuts.clear()
