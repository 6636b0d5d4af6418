import signal
import sys
from pathlib import Path

import pytest

from tests.support.up import check_up


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_up_serves_the_printed_request_and_leaves_nothing_running(tmp_path, tiny_model, stop):
    check_up(Path(sys.executable).with_name("warmroute"), tmp_path, tiny_model, stop)
