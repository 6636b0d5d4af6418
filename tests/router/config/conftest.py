import pytest

from router.config.reader import FleetFileError, read_fleet_file


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "fleet.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_fleet_file(path)

    return read


@pytest.fixture
def problems(read):
    """Each as `LINE: MESSAGE`."""

    def problems(content):
        with pytest.raises(FleetFileError) as caught:
            read(content)
        assert len(str(caught.value).split("\n")) == len(caught.value.problems)
        return [f"{problem.line}: {problem.message}" for problem in caught.value.problems]

    return problems
