import asyncio
import threading
from types import SimpleNamespace

import pytest

from burnish.rollout.worker import Worker
from tests.workflows.plays import built_in, play


def test_an_environments_thread_ends_once_it_is_let_go():
    """Or each episode that fails would leave one behind."""
    threads = []

    def reset(row, seed):
        threads.append(threading.current_thread())
        return "Go."

    game = SimpleNamespace(reset=reset, step=lambda action: ("Won.", 1, True))
    play(built_in("text_environment", environment=lambda: game), {}, ["on"])
    threads[0].join(5)
    assert not threads[0].is_alive()


def test_a_job_that_runs_off_an_iterator_fails_at_once():
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(asyncio.wait_for(Worker().run(lambda: next(iter(()))), 5))
