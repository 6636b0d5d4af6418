import pytest

from tests.compat.differences import DELIBERATE, problems
from tests.compat.versions import RELEASE_VENV


@pytest.fixture(scope="session", autouse=True)
def installed_release():
    if not (RELEASE_VENV / ".installed").exists():
        pytest.exit(f"The release is not installed in {RELEASE_VENV}: run `make test-compat`.", returncode=2)


@pytest.fixture
def assert_kept(request):
    """Asserts that every fact about the release holds of the current version, deliberate differences aside."""

    def check(released_facts, current_facts):
        released_facts = set(released_facts)
        assert released_facts, "nothing was learned about the release"
        if lines := problems(request.node.name, released_facts, current_facts, DELIBERATE):
            pytest.fail("\n".join([*lines, "If that is meant, see tests/compat/differences.py."]), pytrace=False)

    return check
