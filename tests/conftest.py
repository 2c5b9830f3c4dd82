import gc
import os
import signal

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built

import datasets
import pytest
import torch
from hypothesis import settings
from transformers.utils import logging as transformers_logging

pytest.register_assert_rewrite("tests.trainers.runs")

from tests import tiny  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
datasets.disable_progress_bars()
transformers_logging.disable_progress_bar()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore Ctrl-C
torch.set_num_threads(1)  # tiny models gain nothing from more, and workers run side by side

# It runs first, as a fork of a process that has used Ray hangs in the destructor of Ray's gRPC client.
FORKING_FILE = "test_invariants.py"
SLOW_FILES = {"test_ranks.py", "test_docs.py"}


def pytest_collection_modifyitems(items):
    # Files are handed to workers in this order. A slow one at the end would leave the other cores idle.
    items.sort(key=lambda item: (item.path.name != FORKING_FILE, item.path.name not in SLOW_FILES))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="module", autouse=True)
def freeze_imported_objects():
    """Each training run forces a garbage collection, which would spend most of its time on imported modules."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def restore_sigterm_handler():
    """A Ray node that a test starts leaves its handler, which Burnish would take for a script's own."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A tiny Llama with its tokenizer."""
    return tiny.save(tmp_path_factory.mktemp("tiny-llama"))
