import pytest

from tests.omnigen2.golden import load


@pytest.fixture
def pipe():
    return load()
