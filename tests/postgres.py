"""A real PostgreSQL server for tests, which they can kill and start again."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest


def find_binaries():
    """The server's folder: on the PATH, as conda-forge has it, or where Debian keeps it."""
    on_path = [Path(found).resolve()] if (found := shutil.which("initdb")) else []
    candidates = on_path + sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    return next((path.parent for path in candidates if path.with_name("postgres").exists()), None)


class Postgres:
    """`with Postgres() as server:` runs one at `server.url`, on a socket in a temporary folder."""

    password = "hunter2-hunter2"

    def __init__(self):
        self._binaries = find_binaries()
        if self._binaries is None:
            pytest.skip("PostgreSQL's server is not installed")
        self._psycopg = pytest.importorskip("psycopg")
        # Not under pytest's folder: a socket's path must be short, and another user must be able to reach it.
        self._folder = Path(tempfile.mkdtemp(prefix="burnish-pg-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self._process = None
        self.url = f"postgresql://burnish:{self.password}@/postgres?host={self._folder}"

    def __enter__(self):
        (self._folder / "password").write_text(self.password)
        if self._user:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, self._user)
        try:
            options = ["--username=burnish", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "--no-locale"]
            assert self._run("initdb", "data", *options).wait() == 0, self._log()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)  # at once, but it frees its shared memory
            self._process.wait()
        shutil.rmtree(self._folder)

    def start(self):
        """Returns once it takes connections, which after a kill is when it has recovered."""
        settings = ["--listen_addresses=", f"--unix_socket_directories={self._folder}", "--shared_buffers=16MB"]
        self._process = self._run("postgres", "-D", "data", *settings)
        deadline = time.monotonic() + 120
        while True:
            try:
                return self._psycopg.connect(self.url).close()
            except self._psycopg.OperationalError:
                assert self._process.poll() is None and time.monotonic() < deadline, self._log()
                time.sleep(0.05)

    def kill(self):
        """kill -9 of the server and all its processes."""
        server = psutil.Process(self._process.pid)
        server.suspend()  # so that it starts no more
        children = server.children()
        for process in [*children, server]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._process = None
        for child in children:  # a new server refuses to start while one of them holds the shared memory
            with contextlib.suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)

    def _run(self, program, *arguments):
        with (self._folder / "log").open("ab") as log:
            command = [self._binaries / program, *arguments]
            return subprocess.Popen(command, cwd=self._folder, user=self._user, stdout=log, stderr=log)

    def _log(self):
        return (self._folder / "log").read_text()
