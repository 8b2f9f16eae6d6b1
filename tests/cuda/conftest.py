"""Tests for a GPU. They also run on the CPU, which keeps them working where there is none.

They use no network and no file outside the checkout, and need only pytest and the `train` extra.
"""

import pytest
import torch

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    """The CPU, and then the current GPU, as a `torch.device` with no index."""
    return torch.device(request.param)
