"""`burnish run` in one process. What needs Ray is in test_ray.py."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from burnish.cli import main
from burnish.cluster.folder import RunFolder
from burnish.cluster.hosts import Demand, check_fit
from burnish.trainers.checkpoints import saved_steps
from tests import tiny
from tests.cli.test_commands import write_rows
from tests.cluster import agents
from tests.cluster.runs import assert_same_weights, metrics, rewarding, run, trainer_run
from tests.trainers.runs import logged

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("options", "own"),
    [
        ({"beta": 0.1, "temperature": 0.8}, {"num_explorers": 2, "weight_bucket_mb": 0.01}),
        ({"loss_type": "bnpo", "gradient_accumulation_steps": 2}, {"weight_transport": "checkpoint"}),
        ({"method": "RLOO"}, {"weight_transport": "collective", "num_explorers": 2, "buffer_url": "queue"}),
    ],
    ids=str,
)
def test_lock_step_equals_the_trainer(options, own, policy_dir, tmp_path):
    expected = trainer_run(policy_dir, tmp_path, **options)
    output = run(policy_dir, tmp_path, **options | own | {"method": options.get("method", "grpo").lower()})
    for name in ("loss", "grad_norm", "reward", "rewards/by_text/mean", "entropy", "num_tokens"):
        assert metrics(output, name) == pytest.approx(logged(expected, name), rel=1e-4, abs=1e-6), name
    assert_same_weights(output, tmp_path / "expected")


def test_only_an_adapter_travels(policy_dir, tmp_path):
    peft, files = pytest.importorskip("peft"), pytest.importorskip("safetensors.torch")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32)
    trainer_run(policy_dir, tmp_path, trainer={"peft_config": adapter})
    output = run(policy_dir, tmp_path, use_peft=True, lora_dropout=0.0, weight_transport="checkpoint")
    assert_same_weights(output, tmp_path / "expected")
    sent = list((output / "weights").glob("*/*.safetensors"))
    assert len(sent) == 2
    assert all("lora_" in name for path in sent for name in files.load_file(path))


@pytest.mark.parametrize(("interval", "bound"), [(1, 2), (3, 2)])
def test_staleness_stays_within_its_bound(interval, bound, policy_dir, tmp_path):
    options = {"sync_interval": interval, "max_staleness": bound, "max_steps": 12}
    output = run(policy_dir, tmp_path, workflow="tests.cluster.agents.uneven", epsilon=0.01, **options)
    assert max(metrics(output, "staleness/max")) == bound
    assert max(metrics(output, "clip_ratio/region_mean")) > 0
    assert metrics(output, "buffer/consumed") == [24]


def test_sigterm_saves_between_checkpoints_and_the_run_goes_on(policy_dir, tmp_path):
    def signal_in_the_second_step(number):
        if number == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.3)  # or these rewards could complete the step first

    options, output = (
        {"workflow_options": {"later": True}, "optim": "adamw_torch", "learning_rate": 1e-3},
        tmp_path / "out",
    )
    with pytest.raises(SystemExit, match="143"), rewarding(output, signal_in_the_second_step):
        run(policy_dir, tmp_path, **options)
    assert [each.name for each in output.glob("checkpoint-*")] == ["checkpoint-1"]
    with rewarding(output):
        run(policy_dir, tmp_path, "--resume_from_checkpoint", "true", **options)
    trainer_run(policy_dir, tmp_path, optim="adamw_torch", learning_rate=1e-3)
    assert_same_weights(output, tmp_path / "expected")


def test_ctrl_c_saves_an_offline_stage(policy_dir, tmp_path):
    def interrupt():
        while not (output / "log_history.jsonl").exists():
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGINT)

    data, output = write_rows(tmp_path / "rows.jsonl", tiny.rows("text")), tmp_path / "out"
    flags = ["--method=sft", "--use_ray=false", "--max_steps=2000", "--save_strategy=no"]
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(SystemExit, match="130"):
        main(["run", *flags, f"--model_name_or_path={policy_dir}", f"--dataset_name={data}", f"--output_dir={output}"])
    assert 0 < saved_steps(output) < 2000
    assert RunFolder(output).state["finished"] == []


def test_rewards_may_come_later(policy_dir, tmp_path, capsys):
    def look(number):
        if number == 1:
            main(["buffer", "waiting", str(tmp_path / "out"), "--limit=1"])

    trainer_run(policy_dir, tmp_path)
    with rewarding(tmp_path / "out", look) as acknowledged:
        output = run(policy_dir, tmp_path, workflow_options={"later": True})
    assert_same_weights(output, tmp_path / "expected")
    (shown,) = (json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith('{"id"'))
    assert shown["id"] == acknowledged[8]
    with pytest.raises(SystemExit, match="already"):
        main(["buffer", "reward", str(output), shown["id"], "9"])
    main(["buffer", "status", str(output)])
    assert json.loads(capsys.readouterr().out)["consumed"] == 8


def test_a_task_that_fails_or_hangs_harms_only_itself(policy_dir, tmp_path):
    agents.ATTEMPTS.clear()
    faults = ["always", "at first", "hangs", *["none"] * 5]
    rows = [row | {"fault": fault} for row, fault in zip(tiny.rows("chat_prompts", 8), faults, strict=True)]
    rows[2]["task_timeout"] = 0.1
    options = {"workflow": "tests.cluster.agents.unreliable", "task_retries": 1, "shuffle_dataset": False}
    output = run(policy_dir, tmp_path, rows=rows, max_steps=2, **options)
    assert agents.ATTEMPTS == {"always": 8, "at first": 8, "hangs": 8, "none": 12}
    assert metrics(output, "workflow/recovered") == [0.5, 0]
    assert metrics(output, "buffer/given_up") == [2]

    with pytest.raises(SystemExit, match=r"16 tasks in a row have failed.*the simulator is down"):
        run(policy_dir, tmp_path / "all", rows=rows[:1] * 2, **options | {"task_retries": 0})


def test_tasks_that_fail_at_once_do_not_stop_a_run_whose_others_are_slow(policy_dir, tmp_path):
    rows = [{"prompt": tiny.turn("user", "yes"), "fault": fault} for fault in ["always"] * 7 + ["slow"]]
    options = {"workflow": "tests.cluster.agents.unreliable", "task_retries": 0, "shuffle_dataset": False}
    output = run(policy_dir, tmp_path, rows=rows, max_steps=2, max_staleness=2, **options)
    assert metrics(output, "tasks_given_up")[-1] > 16


def test_a_reward_that_never_comes_is_not_awaited_for_ever(policy_dir, tmp_path, caplog):
    options = {"workflow_options": {"later": True}, "reward_timeout": 0.01, "test_split_size": 1}
    output = run(policy_dir, tmp_path, max_steps=1, **options)
    assert metrics(output, "eval_unrewarded_episodes") == [1]
    assert "`eval_reward` leaves out 4 of 4 episodes" in caplog.text
    assert (metrics(output, "grad_norm"), metrics(output, "reward")) == ([0], [])


def test_dynamic_sampling_passes_over_groups_of_equal_rewards(policy_dir, tmp_path):
    names = [f"tests.cluster.agents.{name}" for name in ("constant", "by_text")]
    rows = [row | {"reward_funcs": names[at % 2]} for at, row in enumerate(tiny.rows("chat_prompts"))]
    output = run(policy_dir, tmp_path, rows=rows, reward_funcs=names, dynamic_sampling=True, max_steps=2)
    assert metrics(output, "frac_reward_zero_std") == [0, 0]
    assert metrics(output, "buffer/given_up")[0] > 0


def test_a_row_picks_its_workflow_and_reward(policy_dir, tmp_path):
    agents.Judged.made = agents.Judged.closed = 0
    judge, rows = tmp_path / "judge", tiny.rows("chat_prompts", 3)
    for part in (tiny.classifier(), tiny.tokenizer()):
        part.save_pretrained(judge)
    rows[0]["workflow"], rows[1]["reward_funcs"] = "asked", ["tests.cluster.agents.constant"]
    output = run(
        policy_dir,
        tmp_path,
        rows=rows,
        workflows={"asked": {"workflow": "tests.cluster.agents.Judged", "question": "Is it good? "}},
        auxiliary_models={"judge": {"model": policy_dir, "max_tokens": 4}},
        reward_funcs=["tests.cluster.agents.constant"],
        reward_model_name_or_path=str(judge),
        reward_weights=[0.0, 2.0],
        per_device_train_batch_size=4,
        shuffle_dataset=False,
    )
    judged, constant, both, _ = metrics(output, "reward")
    assert (judged < 1, constant, both) == (True, 14, 14)
    assert len(metrics(output, "rewards/judge/mean")) == 1
    assert (agents.Judged.made, agents.Judged.closed) == (5, 4)  # one only checks the rows, and the others are reused


def test_stages_chain_and_are_evaluated(policy_dir, tmp_path, capsys):
    pytest.importorskip("peft")
    data = {kind: write_rows(tmp_path / f"{kind}.jsonl", tiny.rows(kind, 8)) for kind in ("messages", "chat_pairs")}
    sets = {
        name: write_rows(tmp_path / f"{name}.jsonl", tiny.rows("chat_prompts", 3, len(name))) for name in ("a", "bb")
    }
    stages = [
        {"method": "sft", "dataset_name": data["messages"], "max_steps": 2},
        {"method": "dpo", "dataset_name": data["chat_pairs"], "max_steps": 2},
        {"name": "rl", "eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "learning_rate": 1.0},
    ]
    options = {"stages": stages, "eval_datasets": sets, "use_peft": True, "lora_dropout": 0.0}
    output = run(policy_dir, tmp_path, **options)
    assert [len(metrics(output, "loss", stage)) for stage in ("1-sft", "2-dpo", "rl")] == [2, 2, 4]
    assert metrics(output, "loss", "2-dpo")[0] == pytest.approx(0.6931, abs=1e-4)
    assert (output / "rl" / "adapter_model.safetensors").exists()

    run(policy_dir, tmp_path, "--mode=benchmark", "--benchmark_checkpoints=all", **options)
    assert metrics(output, "step", "benchmark") == [0, 2, 4]
    for name in ("eval_a_reward", "eval_bb_reward"):
        assert metrics(output, name, "benchmark") == pytest.approx(metrics(output, name, "rl"))
        assert len(set(metrics(output, name, "rl"))) == 3
    assert "checkpoint-4: eval_a_reward" in capsys.readouterr().out

    with pytest.raises(
        SystemExit, match=r"1-sft has finished and a later stage has used its model, but `max_steps` is 8"
    ):
        run(policy_dir, tmp_path, "--resume_from_checkpoint=true", "--max_steps=8", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workflow_options": {"later": True}}, "`eval_reward` cannot include a reward that comes later"),
        ({"workflow": "tests.cluster.agents.unreliable", "task_retries": 0}, "4 of 4 episodes.*the simulator is down"),
    ],
)
def test_benchmark_without_rewards_is_an_error(options, message, policy_dir, tmp_path):
    rows = [row | {"fault": "always"} for row in tiny.rows("chat_prompts", 3)]
    with pytest.raises(SystemExit, match=message):
        run(policy_dir, tmp_path, "--mode=benchmark", rows=rows, test_split_size=1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_stalenes": 1}, "run.yaml: unknown option `max_stalenes`. Did you mean `max_staleness`"),
        ({"stages": [{"method": "sft", "workflow": "math"}]}, "stage 1: unknown option `workflow`"),
        ({"stages": [{}, {"method": "dpo"}]}, "tasks.jsonl: preference data needs the columns"),
        ({"sync_interval": 3}, "`max_staleness` must be at least 2"),
        ({"num_iterations": 2}, "Use `buffer_max_uses`"),
        ({"workflow": "tests.cluster.agents.rate"}, "must be an async function"),
        ({"workflow_options": {"latter": True}}, "cannot be called with its options"),
        (
            {"rows": [{"prompt": "a"}, {"prompt": "b", "workflow": "os.system"}]},
            "line 2: its `workflow` has 'os.system'",
        ),
        ({"rows": [{"prompt": "a", "reward_funcs": "os.system"}] * 2}, "line 1: its `reward_funcs` has 'os.system'"),
        ({"rows": [{"prompt": "a"}, {"prompt": "cat " * 3000}]}, "line 2: its prompt has"),
        ({"rows": [{"prompt": "a"}]}, "fewer rows than the 2 prompts"),
        ({"reward_funcs": None}, "no reward"),
        ({"use_vllm": True, "vllm_mode": "server", "num_explorers": 2}, "`num_explorers` must be 1 with"),
        ({"model_name_or_path": "./missing"}, "`model_name_or_path`: "),
        ({"buffer_capacity": 1}, "`buffer_capacity` must be at least"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_bad_config_is_refused_before_anything_starts(options, message, policy_dir, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run(policy_dir, tmp_path, **options)
    assert not (tmp_path / "out").exists()


def test_workers_must_fit_on_single_nodes():
    nodes, free = [{"CPU": 8, "GPU": 1}, {"CPU": 8, "GPU": 3}], {"CPU": 16, "GPU": 4}
    check_fit({"trainer": Demand(1, 4, 2), "explorer": Demand(2, 4, 1)}, nodes, free)
    for demands in ({"trainer": Demand(2, 1, 2)}, {"explorer": Demand(3, 5, 0)}):
        with pytest.raises(ValueError, match="too small"):
            check_fit(demands, nodes, free)


def test_the_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    quicker = ["--use_ray=false", "--max_steps=25", "--lr_scheduler_type=constant", "--per_device_train_batch_size=48"]
    quicker.append("--learning_rate=6e-3")
    main(["run", "examples/agents/async_tiny.yaml", "--output_dir", str(tmp_path), *quicker])
    first, *_, last = metrics(tmp_path, "reward")
    assert last > first + 0.1
