import pytest


@pytest.fixture
def width(width):
    return width * 10


@pytest.fixture(params=[1, 2])
def scale(request):
    return request.param * 100
