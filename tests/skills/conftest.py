import os

import pytest

# Ray forks to start its processes, and gRPC would start its threads again in each fork.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

pytest.importorskip("gymnasium")
pytest.importorskip("threadpoolctl")


@pytest.fixture(autouse=True, scope="package")
def plots():
    """Pictures take longer than these tests' training, so only the test of the report draws any, with this."""
    from burnish.skills import plots

    draw = plots.draw
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots, "draw", lambda *_: b"")
        patch.setattr("burnish.control.monitor._draw", lambda *_: None, raising=False)
        yield draw
