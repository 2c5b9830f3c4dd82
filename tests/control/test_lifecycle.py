"""Saving, resuming, logging, and the command."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from burnish import control
from burnish.cli import main
from burnish.control import monitor, storage
from burnish.control.envs import journal
from tests.control.toys import Counter, Everything, Faulty, Menu, Mortal, agent_for
from tests.runs.files import read_files, write_files


@pytest.fixture(autouse=True)
def in_a_folder_without_drawing(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if "curve" not in request.node.name:
        monkeypatch.setattr(monitor, "_draw", lambda lines, path: None)


def logged(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "steps_per_second"} for line in lines]


PPO = {"n_steps": 8, "n_epochs": 2, "batch_size": 8, "lr_schedule": "linear"}
DQN = {"train_freq": 8, "learning_starts": 20, "buffer_size": 40, "batch_size": 8, "target_update_interval": 50}


@pytest.mark.parametrize(
    ("algorithm", "env", "vector", "options"),
    [
        ("PPO", "CartPole-v1", "native", PPO | {"memory": "lstm", "sequence_length": 4}),
        ("PPO", "CartPole-v1", "subprocess", PPO | {"eval_steps": 60, "eval_episodes": 1}),
        ("PPO", Everything, "sync", PPO),
        ("MAPPO", Mortal, "sync", PPO | {"memory": "gru", "sequence_length": 4}),
        ("DQN", Menu, "sync", DQN | {"prioritized": True, "double": True, "normalize_observations": True}),
    ],
)
def test_a_killed_run_resumes_and_ends_equal_to_an_unbroken_one(algorithm, env, vector, options):
    start = partial(agent_for, algorithm, env, 3, vector, logging_steps=20, save_steps=70, **options)
    whole = start(output_dir="whole").train(160)

    def crash(agent, metrics):
        if agent.steps > 115:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start(output_dir="broken").train(160, [crash])
    resumed = control.load("broken", None if isinstance(env, str) else env, resume=True)
    assert 70 <= resumed.steps < logged("broken")[-1]["step"]
    resumed.train()
    whole.close(), resumed.close()
    assert logged("broken") == logged("whole")
    np.testing.assert_equal(storage.read_arrays(Path("broken"), True), storage.read_arrays(Path("whole"), True))


def test_evaluating_saving_and_closing_do_not_disturb_training():
    plain, busy = (agent_for("PPO", "CartPole-v1", n_steps=8).train(30) for _ in range(2))
    busy.evaluate(2), busy.act(np.zeros(4), deterministic=False), busy.save("saved"), busy.close()
    np.testing.assert_equal(plain.train(30).learners[0].state(), busy.train(30).learners[0].state())


@pytest.mark.parametrize("cause", ["an unseeded environment", "a long episode"])
def test_episodes_that_cannot_be_played_again_are_started_anew(cause, caplog, monkeypatch):
    env = partial(Faulty, "random") if "unseeded" in cause else Counter
    monkeypatch.setattr(journal, "LIMIT_BYTES", 2**20 if "unseeded" in cause else 1)
    agent_for("DQN", env, 8, train_freq=2).train(1).save("saved")
    agent = control.load("saved", env).train(1)
    assert "goes on in new ones" in caplog.text
    assert agent.learners[0].state()["replay/live"][:, 0, 0].tolist() == [True, True, False, True, True, False]


def test_no_run_overwrites_another():
    agent = agent_for("PPO", Counter, output_dir="run").train(1)
    before = Path("run/agent.safetensors").read_bytes()
    fork = control.load("run", Counter).train(1)
    for clash in (partial(agent_for("PPO", Counter, output_dir="run").train, 1), partial(fork.save, "run")):
        with pytest.raises(ValueError, match="holds another run"):
            clash()
    assert Path("run/agent.safetensors").read_bytes() == before
    fork.save("run", overwrite=True)
    assert control.load("run").steps == 2 * agent.steps


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "curve.png", "best/agent.safetensors"])
def test_conflict_with_a_user_file_is_an_error_before_training(name):
    write_files(Path("run"), {name: "user"})
    agent = agent_for("PPO", Counter, output_dir="run", eval_steps=1000)
    with pytest.raises(ValueError, match=f"could overwrite: {Path(name).name}"):
        agent.train(1)
    assert (agent.steps, read_files("run")) == (0, {name: "user"})


def test_user_files_survive_training_and_default_outputs():
    user_files = dict.fromkeys([".tmpabcdef", ".lock", "best/notes.txt", "policy.onnx", "play.gif"], "user")
    write_files(Path("run"), user_files)
    agent_for("PPO", "CartPole-v1", output_dir="run", n_steps=4, eval_steps=4, eval_episodes=1).train(1)
    for command in ("export", "play"):
        with pytest.raises(SystemExit, match=r"could overwrite: (policy\.onnx|play\.gif)\. .*`--output`"):
            main(["control", command, "run"])
    assert {name: Path("run", name).read_text() for name in user_files} == user_files


@pytest.mark.parametrize(
    ("algorithm", "options", "applied", "rejected"),
    [
        (
            "PPO",
            PPO,
            {"learning_rate": 0.1, "gamma": 0.5, "adam_epsilon": 0.1, "max_grad_norm": 1e-6, "n_steps": 4},
            {"seed": 1, "activation": "relu", "normalize_observations": False, "value_norm": "running"},
        ),
        ("DQN", DQN, {"tau": 0.1, "n_step": 1}, {"buffer_size": 400, "prioritized": True, "dueling": False}),
    ],
)
def test_resume_applies_or_rejects_a_changed_option(algorithm, options, applied, rejected):
    def train_resumed(index, **changes):
        agent = control.load(shutil.copytree("run", f"copy-{index}"), resume=True, **changes).train(40)
        return b"".join(weight.tobytes() for weight in agent.learners[0].state().values())

    agent_for(algorithm, "CartPole-v1", 3, output_dir="run", **options).train(30)
    results = [train_resumed(name, **{name: value}) for name, value in applied.items()]
    assert len({train_resumed("unchanged"), *results}) == len(applied) + 1
    for name, value in rejected.items():
        with pytest.raises(ValueError, match=f"`{name}` was .* and is now {value!r}"):
            control.load("run", resume=True, **{name: value})


def test_raised_target_update_interval_still_updates_the_target():
    agent_for("DQN", "CartPole-v1", 3, output_dir="run", **DQN | {"target_update_interval": 1}).train(40)
    agent = control.load("run", resume=True, target_update_interval=20)
    previous = [weight.clone() for weight in agent.learners[0].target.parameters()]
    assert not all(map(np.array_equal, previous, agent.train(60).learners[0].target.parameters()))


def test_run_that_reached_stop_at_return_is_finished(capsys):
    options = {"eval_steps": 1, "eval_episodes": 1, "stop_at_return": 1}
    steps = agent_for("PPO", "CartPole-v1", output_dir="run", **PPO | options).train(1000).steps
    main(["control", "resume", "run"])
    assert f"finished, after {steps} steps" in capsys.readouterr().out
    assert control.load("run", resume=True).train().steps == steps < 100
    assert control.load("run", resume=True, stop_at_return=2).train().steps > steps


@pytest.mark.parametrize("flags", [["--trust_code"], ["--env", "gymnasium:make"]])
def test_stopped_run_resumes_from_the_command_line_with_its_env_kwargs(flags):
    def start(output_dir):
        envs = control.make("gymnasium:make", num_envs=3, id="Pendulum-v1", g=2.0)
        return control.PPO(envs, output_dir=output_dir, logging_steps=1, disable_tqdm=True, **PPO)

    start("unbroken").train(60)
    assert start("stopped").train(60, [lambda agent, _: agent.stop()]).steps < 60
    main(["control", "resume", "stopped", *flags])
    np.testing.assert_equal(storage.read_arrays(Path("stopped"), True), storage.read_arrays(Path("unbroken"), True))


def test_a_run_trains_in_one_place_at_a_time_and_never_goes_back():
    agent = agent_for("PPO", Counter, output_dir="run").train(1)
    twin = control.load("run", Counter, resume=True)
    with pytest.raises(ValueError, match="Another run is training in run"):
        agent.train(1, [lambda *_: twin.train(1)])
    twin.train(300)
    with pytest.raises(ValueError, match="has gone on to step 432, past this agent's 144"):
        agent.train(1)
    assert control.load("run").steps == logged("run")[-1]["step"] == 432


def test_the_files_are_for_all_to_read():
    agent_for("PPO", Counter, output_dir="run").train(1, [lambda _, line: line.update(a=np.nan, b=np.float32(0.5))])
    assert [(line["a"], line["b"]) for line in logged("run")] == [(None, 0.5)]
    assert Path("run/agent.safetensors").stat().st_mode == Path("run/metrics.jsonl").stat().st_mode


def test_a_failed_save_leaves_the_last_checkpoint(monkeypatch):
    agent = agent_for("PPO", Counter, output_dir="run").train(1)
    steps = agent.steps

    def fill_the_disk(arrays, path, header):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(storage, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"agent\.safetensors could not be written, and is left as it was: No space"):
        agent.train(1)
    assert control.load("run").steps == steps


def test_what_cannot_be_loaded_is_named(monkeypatch):
    agent_for("PPO", Counter).save("run")
    with pytest.raises(ValueError, match="no saved agent in elsewhere"):
        control.load("elsewhere")
    with pytest.raises(ValueError, match="the agent is for"):
        control.load("run", "CartPole-v1")
    with pytest.raises(ValueError, match="do not fit"):
        control.load("run", hidden_sizes=[3])
    monkeypatch.setattr(storage, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="newer Burnish"):
        control.load("run")
    Path("run/agent.safetensors").write_bytes(b"not a checkpoint")
    with pytest.raises(ValueError, match="damaged"):
        control.load("run")


def test_code_that_a_folder_names_runs_only_if_trusted():
    agent_for("PPO", Counter).save("run")
    control.load("run").save("copy")
    for folder in ("run", "copy"):
        with pytest.raises(ValueError, match=r"tests\.control\.toys:Counter.*trust_code"):
            control.load(folder).evaluate()
    assert control.load("run", trust_code=True).evaluate(1)["mean_return"] == 6


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("PPO", {"learning_rat": 1}, "Did you mean `learning_rate`"),
        ("PPO", {"gamma": 1.5}, "from 0 to 1"),
        ("PPO", {"n_steps": 2.5}, "a whole number"),
        ("PPO", {"dual_clip": 1.1}, "from 1.2"),
        ("PPO", {"memory": "gru", "n_steps": 10}, "a multiple of"),
        ("PPO", {"report_to": "wandb"}, "needs an `output_dir`"),
        ("MAT", {"num_heads": 3}, "must divide"),
        ("DQN", {"huber_delta": 0}, "above 0"),
        ("DQN", {}, "DQN cannot act in Box"),
    ],
)
def test_bad_options_are_refused(algorithm, options, message):
    with pytest.raises(ValueError, match=message):
        agent_for(algorithm, "Pendulum-v1", **options)


def test_metrics_reach_the_file_the_curve_the_bar_and_tensorboard(capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"report_to": ["tensorboard"], "disable_tqdm": False, "logging_steps": 1, "eval_steps": 100}
    agent = agent_for("PPO", Counter, output_dir="run", **options)
    agent.train(
        1000, [lambda agent, metrics: metrics.update(own=7), lambda agent, _: agent.steps > 100 and agent.stop()]
    )
    assert [(line["step"], line["mean_return"], line["own"]) for line in logged("run")] == [(72, 6, 7), (144, 6, 7)]
    assert Path("run/curve.png").read_bytes().startswith(b"\x89PNG")
    assert "144/1000" in capsys.readouterr().err
    scalars = events.EventAccumulator("run/tensorboard").Reload().Scalars("mean_return")
    assert [(each.step, each.value) for each in scalars] == [(72, 6), (144, 6)]
    assert control.load("run/best").steps == 144


def test_metrics_reach_weights_and_biases(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    folders = dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(tmp_path))
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders}.items():
        monkeypatch.setenv(name, value)
    agent_for("PPO", Counter, output_dir="run", report_to=["wandb"]).train(1)
    wandb.teardown()
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"mean_return" in record.read_bytes()


def test_the_commands(capsys):
    text = "env: Pendulum-v1\nsteps: 1e2\nlearning-rate: 1e-4\nhidden_sizes: [8]\nseed: 1\nenv_kwargs: {g: 1}\n"
    Path("run.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    main(
        [
            "control",
            "train",
            "--config",
            "run.yaml",
            "--seed=2",
            "--num-envs",
            "2",
            "--output_dir",
            "run",
            "--target_kl=inf",
        ]
    )
    record = json.loads(Path("run/run.json").read_text())
    assert [record["options"][name] for name in ("learning_rate", "hidden_sizes", "seed")] == [1e-4, [8], 2]
    assert control.load("run").options.target_kl == np.inf
    assert (record["steps"], record["envs"]["recipe"]["env_kwargs"]) == (192, {"g": 1})
    main(["control", "resume", "run", "--steps", "200"])
    assert [line["step"] for line in logged("run")] == [192, 288]
    capsys.readouterr()
    main(["control", "eval", "run", "--episodes", "2", "--json"])
    assert json.loads(capsys.readouterr().out)["mean_return"] == control.load("run").evaluate(2)["mean_return"]
    pytest.importorskip("imageio_ffmpeg")
    main(["control", "play", "run", "--max_steps", "2", "--output", "film.mp4"])
    assert b"ftyp" in Path("film.mp4").read_bytes()[:16]


def test_a_flags_arguments_reach_the_environment_with_their_types():
    main(["control", "train", "FrozenLake-v1", "--steps=1", "--output_dir=run", "--env_kwargs", "is_slippery=false"])
    assert control.load("run").envs.recipe.env_kwargs == {"is_slippery": False}


def interrupting(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: _interrupt_once() or reward)


def _interrupt_once():
    if not Path("interrupted").exists():
        Path("interrupted").touch()
        os.kill(os.getpid(), signal.SIGINT)


def test_ctrl_c_ends_a_run_with_a_checkpoint():
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit, match="130"):
        main(["control", "train", "tests.control.toys:Counter", "--wrappers", f"{__name__}:interrupting"])
    assert control.load("runs/tests-control-toys-Counter-ppo").steps == 576
    assert signal.getsignal(signal.SIGINT) is handler


def terminating_the_job(env):
    def reward(earned):
        if Path("run/agent.safetensors").exists() and not Path("terminated").exists():
            Path("terminated").touch()
            os.killpg(0, signal.SIGTERM)
        return earned

    return gymnasium.wrappers.TransformReward(env, reward)


def test_sigterm_to_a_whole_job_saves_and_leaves_no_worker():
    flags = f"--vector=subprocess --num_envs=2 --output_dir=run --wrappers={__name__}:terminating_the_job"
    command = [sys.executable, "-m", "burnish", "control", "train", "tests.control.toys:Counter", *flags.split()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    # A worker that lived on would hold the pipe open.
    ended = subprocess.run(command, env=environment, start_new_session=True, capture_output=True, timeout=60)
    assert (ended.returncode, control.load("run").steps) == (128 + signal.SIGTERM, 72), ended.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "Name the environment"),
        ("train CartPole-v1 --algo sac", "one of: ppo, mappo, mat, dqn"),
        ("train CartPole-v1 --step 5", "Did you mean `--steps`"),
        ("train CartPole-v1 --steps many", "takes a whole number"),
        ("train CartPole-v1 --steps 0", "`steps` is 0"),
        ("train CartPole-v1 --buffer_size 5", "no PPO option `buffer_size`"),
        ("train --config bad.yaml", "bad.yaml: `gamma` takes a number, not 'high'"),
        ("eval nowhere", "no saved agent"),
    ],
)
def test_bad_commands_are_refused(arguments, message):
    Path("bad.yaml").write_text("gamma: high")
    with pytest.raises(SystemExit, match=message):
        main(["control", *arguments.split()])
    assert not Path("runs").exists()


def test_help_needs_no_heavy_import_and_training_none_for_language_models():
    script = """
import contextlib, sys
from burnish.cli import main
with contextlib.suppress(SystemExit):
    main(["control", "train", "--help"])
assert not {"torch", "numpy", "gymnasium"} & set(sys.modules)
main(["control", "train", "CartPole-v1", "--steps=1"])
assert not {"transformers", "datasets", "accelerate", "torch._dynamo", "sympy"} & set(sys.modules)
"""
    assert (
        "--buffer_size"
        in subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout
    )
