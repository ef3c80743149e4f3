import pytest

from tests.models.omnigen2.golden import load


@pytest.fixture
def pipe():
    return load()
