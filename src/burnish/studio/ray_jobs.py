"""Ray's Jobs API. Its client has no timeouts, so these run in a worker."""

import os
from typing import Any
from urllib.parse import urlsplit

from burnish.declare import check
from burnish.extras import require
from burnish.studio import supervisor

# Ray gives this to a shell, so nothing that the user typed is in it.
_ENTRYPOINT = f"python -m {supervisor.__name__}"


def check_address(address: str) -> None:
    """Ray would import a module named after any other scheme, or join a cluster to look for its API."""
    parts = urlsplit(address)
    check(
        parts.scheme in ("http", "https") and bool(parts.hostname) and address.startswith(parts.scheme),
        "Give the address of the cluster's Jobs API, as in http://127.0.0.1:8265.",
    )
    check("@" not in parts.netloc, "The address is kept with the run, so give Ray's token in RAY_AUTH_TOKEN.")


def _client(address: str) -> Any:
    check_address(address)
    for module in ("ray", "requests"):
        require(module, extra="cluster", feature="A Ray job")
    from ray.job_submission import JobSubmissionClient

    os.environ["RAY_API_SERVER_ADDRESS"] = address  # the client prefers this, and RAY_ADDRESS, to its argument
    return JobSubmissionClient(address)


def reach(address: str) -> None:
    _client(address)


def submit(address: str, name: str, order: str, gpus: float) -> None:
    _client(address).submit_job(
        entrypoint=_ENTRYPOINT,
        submission_id=name,
        runtime_env={"env_vars": {supervisor.ORDER_VARIABLE: order}},
        entrypoint_num_gpus=gpus or None,
    )


def ending(address: str, name: str) -> tuple[int | None, str] | None:
    """Its exit code and Ray's message, once it has ended."""
    client = _client(address)
    try:
        job = client.get_job_info(name)
    except RuntimeError as error:
        if "status code 404" not in str(error):
            raise
        return None, "The cluster no longer knows this job."
    if not job.status.is_terminal():
        return None
    return 0 if job.status == "SUCCEEDED" else job.driver_exit_code, job.message or ""


def stop(address: str, name: str) -> None:
    _client(address).stop_job(name)
