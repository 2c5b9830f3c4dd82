"""A studio in a process of its own, and a browser for it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import pytest

# Markup for HTML, for Vue, for a script's string and for ECharts. If any of it runs, it sets `window.hacked`.
HOSTILE = "<img src=x onerror=hacked=1>{{hacked=1}}`${hacked=1}`{b|b}"
_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
_QUIET += ["--disable-background-networking", "--disable-component-update"]


@dataclass
class Studio:
    folder: Path  # its working directory
    origin: str
    token: str
    process: subprocess.Popen

    @property
    def prefix(self):
        from burnish.studio.guard import prefix_of

        return prefix_of(self.token)

    def url(self, path="/", **query):
        return f"{self.origin}{self.prefix}{path}?{urlencode(query, doseq=True)}".rstrip("?")


@contextmanager
def running_studio(folder, *arguments):
    variables = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    variables.pop("PYTEST_CURRENT_TEST", None)  # NiceGUI would act otherwise than it does for users
    command = [sys.executable, "-m", "burnish", "studio", "--port", "0", *arguments]
    with (
        (folder / "studio.err").open("w") as errors,
        subprocess.Popen(
            command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as process,
    ):
        try:
            printed = re.search(r"(http://\S+)/\?token=(\S+)", process.stdout.readline())
            assert printed, (folder / "studio.err").read_text()
            yield Studio(folder, *printed.groups(), process)
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(20)


@contextmanager
def running_browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium on PATH")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        context = driver.chromium.launch(executable_path=chromium, args=_QUIET).new_context()
        context.set_default_timeout(60_000)
        yield context


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result
