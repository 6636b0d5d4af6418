"""The five promises of docs/security.md, each through a real router's process."""

import pytest

from tests.support.storing_engine import StoringEngine


@pytest.fixture
def engine(start):
    return start(StoringEngine())


@pytest.fixture
def other_engine(start):
    return start(StoringEngine())


@pytest.fixture
def file(tmp_path):
    return tmp_path / "fleet.yaml"
