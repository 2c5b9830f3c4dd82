"""Launching and stopping. A `sitecustomize` takes the place of the command, which would take seconds to import."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest

from burnish.studio import jobs, processes, workspace
from burnish.studio.run_options import NOT_RECORDED, find_differences, read_run_options
from burnish.studio.workspace import Cluster, Workspace
from tests.studio.serving import until

OPENING = """
import json, os, signal, subprocess, sys, time
def report(**facts):
    with open("draft.json", "w") as file:
        json.dump({"config": open(sys.orig_argv[-1]).read(), "arguments": sys.orig_argv[1:], **facts}, file)
    os.replace("draft.json", "report.json")
"""
LINGERS = """
    deaf = {"preexec_fn": lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN)}
    escapes = ({"env": {}}, {"start_new_session": True})
    children = [subprocess.Popen(["/bin/sleep", "60"], **deaf, **how) for how in escapes]
    report(pids=[os.getppid(), os.getpid(), *(each.pid for each in children)])
    time.sleep(60)
"""


@pytest.fixture
def studio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Workspace(Path("runs"))) as made:
        made.checker = mock.AsyncMock(close=mock.Mock())  # its checks have their own tests
        yield made
        for job in (job for run in made.runs.all() for job in run.jobs):
            processes.stop(job.id, 0)


def launch(studio, code, cluster=None, command="sft", **config):
    modules = Path("modules").resolve()
    modules.mkdir(exist_ok=True)
    (modules / "sitecustomize.py").write_text(f"{OPENING}if True:\n    {code.strip()}\n    os._exit(0)")
    Path("report.json").unlink(missing_ok=True)
    return asyncio.run(studio.launch(command, {"output_dir": "runs/a"} | config, modules, cluster))


def report():
    until(Path("report.json").exists)
    return json.loads(Path("report.json").read_text())


def ended(studio, name="a"):
    until(lambda: studio.runs.named(name).state not in jobs.GOING)
    return studio.runs.named(name)


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_job_gets_its_secrets_and_its_folder_does_not(studio, tmp_path):
    name = launch(studio, "report()", output_dir="else where/$(touch x)", hub_token="s3cret", max_steps=2)
    seen, run = report(), ended(studio, name)
    assert run.state == "finished" and [each.name for each in studio.runs.all()] == ["../else where/$(touch x)"]
    assert "hub_token: s3cret" in seen["config"] and seen["arguments"][:-1] == ["-m", "burnish", "sft", "--config"]
    assert not Path(seen["arguments"][-1]).exists() and not Path("x").exists()
    assert not any(b"s3cret" in each.read_bytes() for each in run.folder.rglob("*") if each.is_file())
    assert read_run_options(run) == {"output_dir": "else where/$(touch x)", "max_steps": 2}


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("print('loading\\nburnish sft: error: row 3 is bad.'); os._exit(1)", "row 3 is bad."),
        (
            "print('Traceback\\n  File x\\ntorch.OutOfMemoryError: no room'); os._exit(1)",
            "torch.OutOfMemoryError: no room",
        ),
        ("os.kill(os.getpid(), 9)", "It was ended by signal 9"),
    ],
)
def test_a_failed_run_says_why(studio, code, why):
    launch(studio, code)
    run = ended(studio)
    assert run.state == "failed" and run.jobs[0].why_failed().startswith(why)


def test_an_option_that_only_one_run_was_given_is_a_difference(studio):
    launch(studio, "pass", use_peft=True, seed=42)
    launch(studio, "pass", output_dir="runs/b")
    Path("runs/b/training_args.json").write_text('{"seed": 42, "max_steps": -1}')
    assert find_differences([ended(studio), ended(studio, "b")]) == {"use_peft": [True, None]}


def test_a_dataset_that_one_run_did_not_record_is_reported_and_an_alias_is_no_difference(studio):
    launch(studio, "pass", model="org/model", dataset_name="a.jsonl")
    launch(studio, "pass", output_dir="runs/b", model_name_or_path="org/model", dataset_name="b.jsonl")
    assert find_differences([ended(studio), ended(studio, "b")]) == {"dataset_name": ["a.jsonl", "b.jsonl"]}
    Path("runs/trl/checkpoint-1").mkdir(parents=True)
    assert find_differences([ended(studio), ended(studio, "trl")])["dataset_name"] == ["a.jsonl", NOT_RECORDED]


def test_the_reported_options_are_those_that_trained(studio):
    def save_checkpoint(step, learning_rate):
        (directory := Path(f"runs/a/checkpoint-{step}")).mkdir()
        (directory / "training_args.json").write_text(json.dumps({"learning_rate": learning_rate, "seed": step}))

    def get_options():
        return [read_run_options(ended(studio))[name] for name in ("learning_rate", "seed")]

    launch(studio, "pass", learning_rate=0.1)
    ended(studio)
    save_checkpoint(1, 0.1)
    launch(studio, "os._exit(1)", learning_rate=0.2, resume_from_checkpoint=True)  # as if the change were refused
    assert get_options() == [0.1, 1]
    launch(studio, "pass", learning_rate=0.3, resume_from_checkpoint=True)
    assert get_options() == [0.3, 1]
    save_checkpoint(2, 0.4)  # by a resume from a shell
    assert get_options() == [0.4, 2]


def test_a_directory_has_one_running_job(studio):
    launch(studio, "report(); time.sleep(60)")
    for config in ({}, {"resume_from_checkpoint": True}, {"command": "run", "mode": "both"}):
        with pytest.raises(ValueError, match="still running"):
            launch(studio, "pass", **config)
    asyncio.run(studio.stop(studio.runs.named("a")))
    launch(studio, "pass", resume_from_checkpoint=True)
    assert [job.state() for job in ended(studio).jobs][1:] == ["finished"] and studio.new_folder("sft") == "runs/sft-1"

    def create_competing_job(*_):
        Path("runs/a/_studio/3").mkdir()

    with (
        mock.patch.object(jobs, "raise_if_running", create_competing_job),
        pytest.raises(ValueError, match="just been"),
    ):
        jobs.claim(Path("runs/a"), "sft", {}, None)


@pytest.mark.parametrize("supervisor_dies", [False, True])
def test_another_studio_stops_all_of_a_job(studio, monkeypatch, supervisor_dies):
    monkeypatch.setattr(workspace, "_STOPPING_SECONDS", 0.3)
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    launch(studio, "signal.signal(signal.SIGTERM, signal.SIG_IGN)" + LINGERS)
    seen = report()
    if supervisor_dies:
        os.kill(seen["pids"][0], signal.SIGKILL)
        until(lambda: is_gone(seen["pids"][0]))
    with closing(Workspace(Path("runs"))) as restarted:
        run = restarted.runs.named("a")
        assert run.state == "running"
        asyncio.run(restarted.stop(run))
    assert all(map(is_gone, seen["pids"])) and ended(studio).state == "stopped"
    assert supervisor_dies or not Path(seen["arguments"][-1]).exists()


def test_a_pid_that_has_passed_to_another_process_is_left_alone(studio):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, start_new_session=True) as other:
        job = jobs.announce(jobs.claim(Path("runs/a").resolve(), "sft", {"output_dir": "runs/a"}, None), pid=other.pid)
        processes.stop(job.id, 0)
        assert studio.runs.named("a").state == "failed" and "process is gone" in job.why_failed()
        assert other.poll() is None
        other.communicate(b"\n")


def test_ray_jobs_through_rays_own_client(studio, monkeypatch):
    pytest.importorskip("ray")
    from tests.studio.ray_server import ray_jobs_api

    def after_asking(name):
        asyncio.run(studio.all_runs())
        asyncio.run(studio.ask_ray())
        return studio.runs.named(name).state

    with ray_jobs_api() as api, ray_jobs_api() as unasked:
        monkeypatch.setenv("RAY_ADDRESS", unasked.address)
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", api.token)
        for address in ("auto", "os://x", api.address.replace("//", "//me:pw@")):
            with pytest.raises(ValueError, match="address"):
                launch(studio, "pass", Cluster(address))
        assert not Path("runs").exists()

        launch(studio, "report(); time.sleep(60)", Cluster(api.address, 2), "run", workflow="${HOME}; touch x")
        ((request, _),) = api.jobs.values()
        assert request.entrypoint == "python -m burnish.studio.supervisor" and request.entrypoint_num_gpus == 2
        assert "workflow: ${HOME}; touch x\nray_address: auto" in report()["config"] and not unasked.jobs
        assert after_asking("a") == "running"
        asyncio.run(studio.stop(studio.runs.named("a")))
        assert ended(studio).state == "stopped"

        api.path = "/nowhere"  # a node that lacks Burnish
        launch(studio, "pass", Cluster(api.address), output_dir="runs/b")
        until(lambda: after_asking("b") == "failed")
        assert "not found" in studio.runs.named("b").jobs[0].why_failed()
