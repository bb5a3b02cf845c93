import pytest
import torch

from rungwise.nn.models import model_builder

from .architectures import NanoGpt, TorchLayers, write_config


@pytest.fixture
def build(tmp_path):
    """A small model of a family, with a vocabulary of 96."""

    def small(family, width, depth=2, *, head_size=16, kv_heads=None, **config):
        functions = {"nanogpt": NanoGpt, "torch": TorchLayers}
        spec = functions.get(family) or write_config(tmp_path, family, **config)
        sizes = {"head_size": head_size, "kv_heads": kv_heads, "vocab": 96, "max_experts": 4}
        return model_builder(spec)(width, depth, **sizes).eval()

    torch.manual_seed(0)
    return small
