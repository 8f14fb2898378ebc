import pytest
from mixes import TINY


@pytest.fixture
def model(write):
    return write("tiny.yaml", TINY)
