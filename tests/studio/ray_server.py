"""A stand-in for Ray's Jobs API, with the routes of `dashboard/modules/job/job_head.py` and Ray's own message types.

Like `job_supervisor.py`, it gives the entrypoint to a shell in a new session, and stops it by its process group.
"""

import dataclasses
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import ray
from ray.dashboard.modules.job.common import JobStopResponse, JobSubmitRequest, JobSubmitResponse
from ray.dashboard.modules.job.pydantic_models import JobDetails


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self._answer("Unauthorized", 401)
        if self.path == "/api/version":
            return self._answer({"version": "4", "ray_version": ray.__version__})
        name = self.path.removeprefix("/api/jobs/")
        if name not in self.server.jobs:
            return self._answer(f"Job {name} does not exist", 404)
        request, process = self.server.jobs[name]
        code = process.poll()
        status = "RUNNING" if code is None else "FAILED" if code else "SUCCEEDED"
        message = process.stdout.read() if code else None
        details = {"status": status, "entrypoint": request.entrypoint, "message": message, "driver_exit_code": code}
        self._answer(json.loads(JobDetails(type="SUBMISSION", submission_id=name, **details).model_dump_json()))

    def do_POST(self):
        if self.path.endswith("/stop"):
            os.killpg(self.server.jobs[self.path.split("/")[-2]][1].pid, signal.SIGTERM)
            return self._answer(dataclasses.asdict(JobStopResponse(stopped=True)))
        request = JobSubmitRequest(**json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        variables = os.environ | {"PATH": self.server.path} | request.runtime_env["env_vars"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": "/", "env": variables}
        process = subprocess.Popen(request.entrypoint, shell=True, start_new_session=True, **options)
        self.server.jobs[request.submission_id] = request, process
        self._answer(dataclasses.asdict(JobSubmitResponse(request.submission_id, request.submission_id)))

    def _answer(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def ray_jobs_api():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.jobs, server.path, server.token = {}, str(Path(sys.executable).parent), secrets.token_hex(32)
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            for _, process in server.jobs.values():
                with suppress(ProcessLookupError), process:
                    if process.poll() is None:
                        os.killpg(process.pid, signal.SIGKILL)
