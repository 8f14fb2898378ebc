import pytest
from result_views import one_of_each


@pytest.fixture(scope="session")
def views():
    return one_of_each()
