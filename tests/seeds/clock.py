"""An event loop whose time passes only when every task waits, so that a run is quick and always the same."""

import asyncio
import contextlib
import logging
from unittest import mock

UNIX_START_S = 1_700_000_000


class VirtualLoop(asyncio.BaseEventLoop):
    """It is its own selector, and moves the clock on where a real one would wait."""

    def __init__(self):
        super().__init__()
        self.now_s = 1000.0
        self._selector = self

    def time(self):
        return self.now_s

    def select(self, timeout_s):
        assert timeout_s is not None, "every task waits for another"
        self.now_s += timeout_s + 1e-6

    def run_in_executor(self, _executor, function, *arguments):
        """A thread would finish at a time of its own."""
        done = self.create_future()
        done.set_result(function(*arguments))
        return done

    def _process_events(self, _):
        pass

    def _write_to_self(self):
        pass


def run_virtually(main, patches):
    """`patches` maps dotted names to what they are for the run."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner, contextlib.ExitStack() as stack:
        loop = runner.get_loop()
        clocks = {"time.monotonic": loop.time, "time.time": lambda: UNIX_START_S + loop.now_s}
        for name, value in (clocks | patches).items():
            stack.enter_context(mock.patch(name, value))
        logging.disable()
        stack.callback(logging.disable, logging.NOTSET)
        return runner.run(main())
