import pytest
import torch
from torch import backends


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)
    return torch.device(request.param)


@pytest.fixture(params=["default", "medium", "allow_tf32", "fp32_precision"])
def arithmetic(request):
    """Each way in which users allow float32 products to be rounded."""
    if request.param == "medium":
        torch.set_float32_matmul_precision("medium")
    elif request.param == "allow_tf32":
        backends.cuda.matmul.allow_tf32 = True
    elif request.param == "fp32_precision":
        backends.fp32_precision = "tf32"
    yield request.param
    torch.set_float32_matmul_precision("highest")
    for switch in (backends, backends.cuda.matmul, backends.mkldnn.matmul):
        switch.fp32_precision = "none"
