"""Runs are found and followed, whoever started them."""

import asyncio
import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.cli import main
from burnish.studio import control_runs, curves, episodes, rows
from burnish.studio.curves import MOST_POINTS, Curves, Point, smoothed
from burnish.studio.run_options import NOT_RECORDED, find_differences, read_run_options
from burnish.studio.runs import Runs, can_resume, find_model_directory
from burnish.studio.tails import PAGE_BYTES, read_log
from burnish.studio.worker import Worker
from tests import tiny


def lines(entries):
    return "".join(json.dumps(each) + "\n" for each in entries)


def means(followed, name="loss", stage=""):
    return [(each.step, each.mean) for each in followed.read()[name][stage].points]


@given(st.lists(st.integers(0, 400), max_size=6))
def test_a_file_that_arrives_in_pieces_gives_each_line_once(tmp_path_factory, cuts):
    folder, data = tmp_path_factory.mktemp("run"), lines({"step": n, "loss": n / 2} for n in range(16)).encode()
    followed = Curves(folder)
    for cut in (*sorted(cuts), len(data)):
        (folder / "metrics.jsonl").write_bytes(data[:cut])
        followed.read()
    assert means(followed) == [(n, n / 2) for n in range(16)]


def test_steps_that_a_resumed_run_takes_back_leave_the_curve(tmp_path):
    path, followed = tmp_path / "metrics.jsonl", Curves(tmp_path)
    path.write_text(lines({"step": n, "loss": 9} for n in range(3)))
    followed.read()
    path.write_text(lines([{"step": 0, "loss": 9}, *({"step": n, "loss": 1} for n in range(1, 5))]) + "[]\nnoise\n")
    assert means(followed) == [(0, 9), (1, 1), (2, 1), (3, 1), (4, 1)]


def test_a_long_run_keeps_its_spikes_in_few_points_and_is_read_once(tmp_path, monkeypatch):
    path, followed = tmp_path / "metrics.jsonl", Curves(tmp_path)
    values = {7001: 500.0, 9: None, 10: float("nan")}
    path.write_text(lines({"step": n, "loss": values.get(n, 2.0), "note": "text"} for n in range(20_000)))
    ((name, stages),) = followed.read().items()
    points, not_finite = stages[""]
    assert name == "loss" and not_finite == 2 and MOST_POINTS / 2 <= len(points) <= MOST_POINTS
    assert max(each.high for each in points) == 500 and points[-1].step == 19_999
    assert sorted({each.mean for each in points}) == [2, (31 * 2 + 500) / 32]

    parsed = []
    monkeypatch.setattr(curves, "as_object", lambda line: parsed.append(line) or json.loads(line))
    with path.open("a") as file:
        file.write(lines([{"step": 20_000, "loss": 2.0}]))
    assert means(followed)[-1] == (20_000, 2) and len(parsed) == 1


def test_smoothing_is_not_pulled_towards_zero():
    assert smoothed([Point(1, 6, 6, 6), Point(2, 0, 0, 0)], 0.5) == [(1, 6), (2, 2)]


def test_a_log_is_paged_back_without_gaps_and_shows_a_bars_last_state(tmp_path):
    path, written = tmp_path / "log.txt", [f"line {n} é" for n in range(20_000)]
    path.write_bytes("\n".join([*written, "\x1b[32m 10%\r 50%\r100%\x1b[0m\r\n"]).encode())
    pages = [read_log(path)]
    while pages[0].start:
        pages.insert(0, read_log(path, pages[0].start))
    assert max(each.end - each.start for each in pages) <= PAGE_BYTES
    assert "\n".join(each.text for each in pages).split("\n") == [*written, "100%"]


def test_runs_of_every_kind_are_found(tmp_path, model_dir, monkeypatch):
    pytest.importorskip("gymnasium")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text(lines(tiny.rows("chat_completion", 8)))
    (tmp_path / "run.yaml").write_text("stages: [{method: sft}, {name: rl}]")
    common = f"--model {model_dir} --dataset_name rows.jsonl --max_steps 2 --logging_steps 1 --num_generations 4"
    common += " --max_completion_length 3 --reward_funcs think_format_reward"
    main(f"grpo {common} --output_dir runs/online --log_completions".split())
    main(f"run run.yaml {common} --output_dir runs/deep/agent --use_ray false".split())
    main(["control", "train", "CartPole-v1", "--steps", "768", "--n_epochs", "1", "--output_dir", "runs/balance"])
    (tmp_path / "runs/trl/checkpoint-4").mkdir(parents=True)
    state = tmp_path / "runs/trl/checkpoint-4/trainer_state.json"
    state.write_text(json.dumps({"global_step": 4, "max_steps": 9, "log_history": [{"step": 4, "loss": 0.5}]}))
    os.utime(state, (0, 0))

    played = json.loads((tmp_path / "runs/balance/run.json").read_text())
    runs = {run.name: run for run in Runs(tmp_path / "runs").all()}
    assert {name: (run.kind, run.state, run.step, run.headline[0]) for name, run in runs.items()} == {
        "online": ("grpo", "finished", 2, "reward"),
        "deep/agent": ("run", "finished", 2, "reward"),
        "balance": ("control ppo", "finished", played["steps"], "mean_return"),
        "trl": ("", "idle", 4, "loss"),
    }
    history = json.loads((tmp_path / "runs/online/trainer_state.json").read_text())["log_history"]
    assert means(Curves(runs["online"].folder)) == [(each["step"], each["loss"]) for each in history if "loss" in each]
    assert means(Curves(runs["trl"].folder)) == [(4, 0.5)]
    assert Curves(runs["deep/agent"].folder).read()["loss"].keys() == {"1-sft", "rl"}
    control_options = {"env": "CartPole-v1", "algo": "ppo", "steps": 768, "num_envs": 16, "n_epochs": 1}
    assert read_run_options(runs["balance"]).items() >= control_options.items()
    assert read_run_options(runs["online"])["num_generations"] == 4

    differences = find_differences([runs["online"], runs["trl"]])
    assert differences == {
        "model_name_or_path": [model_dir, NOT_RECORDED],
        "dataset_name": ["rows.jsonl", NOT_RECORDED],
    }
    stage_options = read_run_options(runs["deep/agent"])
    assert stage_options["dataset_name"] == stage_options["1-sft.dataset_name"] == "rows.jsonl"
    assert stage_options["train_dataset_hash"]
    (tmp_path / "rows.jsonl").write_text(lines(tiny.rows("chat_completion", 8)[::-1]))
    main(f"grpo {common} --output_dir runs/edited --log_completions".split())
    edited_run = Runs(tmp_path / "runs").named("edited")
    assert find_differences([runs["online"], edited_run]).keys() == {"train_dataset_hash"}

    agent = tmp_path / "runs/agent"
    shutil.copytree(runs["balance"].folder, agent / "skills/stay")
    (agent / "skills.json").write_text('{"format_version": 1, "spaces": {}}')
    (agent / "skills/stay/report.json").write_text('{"scenarios": {"calm": {"mean_return": 3.5, "ended": {}}}}')
    skill = Runs(tmp_path / "runs").named("agent/skills/stay")
    assert skill.kind == "skill ppo" and episodes.latest(skill, 0, 9)[0][:2] == ("Scenario calm", {"mean_return": 3.5})
    assert control_runs.read_code_paths(runs["balance"].folder) == []
    resumable = {name for name, run in runs.items() if can_resume(run._replace(state="stopped"))}
    assert resumable == {"online", "deep/agent", "balance"} and not any(map(can_resume, runs.values()))
    model_directories = {name: find_model_directory(run) for name, run in runs.items()}
    assert model_directories == {name: runs[name].folder for name in ("online", "balance")} | {
        "deep/agent": runs["deep/agent"].folder / "rl",
        "trl": None,
    }

    logged = episodes.latest(runs["online"], 6, 4)
    assert [each.title for each in logged] == ["Step 2", "Step 2", "Step 1", "Step 1"]
    assert logged[0].numbers["think_format_reward"] == 0 and logged[0].texts["prompt"][0]["role"] == "system"
    (buffered,) = episodes.latest(runs["deep/agent"], 0, 1)
    (prompt, is_trained), (_, is_sampled) = buffered.sequences[0]
    assert buffered.numbers["reward"] == 0 and prompt.endswith("assistant\n") and is_sampled and not is_trained


@pytest.mark.parametrize("kind", ["messages", "chat_pairs", "completion"])
def test_the_marked_tokens_are_those_of_data_show(kind, tmp_path, model_dir, capsys):
    path = tmp_path / "rows.jsonl"
    path.write_text(lines(tiny.rows(kind)))
    main(
        [
            "data",
            "show",
            str(path),
            "--model",
            model_dir,
            "--row",
            "11",
            "--assistant_only_loss",
            str(kind == "messages"),
        ]
    )
    printed = capsys.readouterr().out
    encoding = {"model_name_or_path": model_dir, "assistant_only_loss": kind == "messages"}
    page = rows.page({"dataset_name": str(path)}, encoding, 10, 5)
    assert page.total == 12 and [each.number for each in page.rows] == [10, 11] and page.rows[1].sequences
    for sequence in page.rows[1].sequences:
        assert "".join(f"⟦{text}⟧" if trained else text for text, trained in sequence.spans) in printed
        assert f"{sequence.tokens} tokens, {sequence.trained} trained" in printed


def test_a_bad_row_says_why_and_hides_no_other(tmp_path, model_dir):
    path, data = tmp_path / "rows.jsonl", tiny.rows("messages", 2)
    path.write_text(lines([{"messages": tiny.turn("robot", "hello")}, *data]))
    bad, cut, _ = rows.page({"dataset_name": str(path)}, {"model_name_or_path": model_dir, "max_length": 5}, 0, 9).rows
    assert "line 1" in bad.note and "robot" in bad.note and cut.sequences[0].tokens == 5 and "max_length" in cut.note
    path.write_text(lines([{"question": "what"}]))
    page = rows.page({"dataset_name": str(path)}, {"model_name_or_path": model_dir}, 0, 9)
    assert page.note.startswith("No tokens are marked") and page.rows[0].columns == {"question": "what"}


def test_a_worker_that_dies_or_hangs_is_replaced():
    async def use(worker):
        with pytest.raises(ValueError, match="died"):
            await worker.call(os._exit, 1)
        with pytest.raises(ValueError, match="TypeError"):
            await worker.call(len, 1)
        worker._patience = 0.1
        with pytest.raises(ValueError, match="no answer"):
            await worker.call(__import__("signal").pause)
        worker._patience = 60
        assert await worker.call(len, "abc") == 3

    asyncio.run(use(worker := Worker(60)))
    worker.close()
