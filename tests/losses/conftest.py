import pytest
import torch
from penalty_cases import PENALTIES, draw


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture(params=PENALTIES, scope="module")
def make(request):
    return PENALTIES[request.param]


@pytest.fixture(params=["numbers", "labels"], scope="module")
def case(make, request):
    tied, free, b, c = draw(labels=request.param == "labels")
    return make().fit(b, given=c), tied, free, b, c
