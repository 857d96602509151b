import pytest

from kcli.kernels.paged.mla.config import MlaConfig
from kcli.kernels.runtime.config import override


@pytest.fixture(params=["triton", pytest.param("gluon", marks=pytest.mark.gpu)], autouse=True)
def kernel(request):
    """Every test here runs with each kernel. Where the Gluon one cannot run, the other does."""
    with override(MlaConfig, gluon=int(request.param == "gluon")):
        yield request.param
