"""Tests of the installed package. Their CUDA forms skip where there is no GPU."""

import pytest
import torch

import secateur

needs_gpu = pytest.mark.skipif(
    not (secateur.has_cuda and torch.cuda.is_available()), reason="there is no GPU"
)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
