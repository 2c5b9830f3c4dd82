"""The real engines, each played to its end."""

import asyncio
import ipaddress
import json
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from burnish.data.rows import DataError
from burnish.workflows.game_process import GameProcess
from tests.workflows.plays import act, built_in, closing, episode, play, seen

EXAMPLES = Path(__file__).parents[2] / "examples" / "agents"


def games():
    """The processes that play games for this one, and all that they started."""
    # Another test may have left a zombie, which has no command line.
    hosts = [each for each in psutil.Process().children() if "host.py" in str(each.as_dict(["cmdline"]))]
    return hosts + [child for host in hosts for child in host.children(recursive=True)]


def have_ended(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(runs, processes))


def check_examples(name):
    for line in (EXAMPLES / f"{name}.jsonl").read_text().splitlines():
        built_in(name).check_row(json.loads(line))


STUCK = """
import subprocess, sys
class Game:
    def reset(self):
        self.child = subprocess.Popen(["sleep", "60"])
        print("noise")
        return "ready"
    def step(self, action):
        self.child.wait()
"""


def test_a_stuck_game_ends_with_all_it_started_when_its_parent_dies(tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text(STUCK)
    monkeypatch.syspath_prepend(tmp_path)
    game = GameProcess("stuck:Game", dict, "")
    assert game.reset({}, 0) == "ready"
    processes = games()
    with game._process.stdin as pipe:  # a parent's death closes it
        pipe.write('["step", {"action": ""}]\n')
    assert len(processes) == 2 and have_ended(processes)
    game.close()


def test_scienceworld():
    pytest.importorskip("scienceworld")
    if not shutil.which("java"):
        pytest.skip("needs Java")
    row = {"task": "lifespan-longest-lived", "variation": 0}
    # As ScienceWorld's own `get_gold_action_sequence` gives it.
    gold = ["open door to greenhouse", "go to greenhouse", "open door to outside", "go to outside"]
    gold.append("focus on baby baby brown bear")

    async def episodes():
        async with closing(built_in("scienceworld", max_turns=6)) as workflow:
            outcome, model = await episode(workflow, row, act(*gold))
            assert outcome.items() >= {("reward", 1), ("success", 1), ("turns", 5)}
            assert "longest life span" in seen(model)[1]
            outcome, model = await episode(workflow, row, act("xyzzy", "reset task", "exit", "quit", ""))
            assert outcome.items() >= {("reward", 0), ("out_of_turns", 1)}
            assert set(seen(model)[3::2]) == {"No known action matches that input."}
            assert (await episode(workflow, row, act(*gold[:4], "xyzzy")))[0]["reward"] == 0.5
            outcome, _ = await episode(workflow, row, act(*gold[:4], "focus on axe"))
            assert outcome.items() >= {("reward", 0), ("turns", 5)}
            with pytest.raises(RuntimeError, match="from 0 to 124"):
                await episode(workflow, row | {"variation": 125}, ["wait"])

            _, java = processes = games()
            addresses = [ipaddress.ip_address(each.laddr.ip) for one in processes for each in one.net_connections()]
            assert addresses and all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)
            java.send_signal(signal.SIGSTOP)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(episode(workflow, row, ["wait"]), 0.2)
        return processes

    assert have_ended(asyncio.run(episodes()))
    check_examples("scienceworld")
    for column, value in [("task", "fly"), ("variation", -1)]:
        with pytest.raises(DataError, match=column):
            built_in("scienceworld").check_row(row | {column: value})


def test_textworld(tmp_path, monkeypatch):
    pytest.importorskip("textworld")
    monkeypatch.chdir(tmp_path)
    row = {"seed": 1, "challenge": "tw-simple", "settings": {"rewards": "dense", "goal": "brief", "level": None}}
    meta = ["save", "script", "look. save", "look then script on", "look\nsave", "look, undo", r"look \help", "restart"]

    async def episodes():
        async with closing(built_in("textworld", cache_dir="games", max_turns=15)) as workflow:
            outcome, model = await episode(workflow, row, act(*meta, "quit", "tw-print version", "é" * 300, "xyzzy"))
            assert outcome.items() >= {("reward", 0), ("turns", 15)}
            assert not any(word in text.lower() for text in seen(model)[3::2] for word in ("save", "transcript"))
            assert [each.name for each in tmp_path.iterdir()] == ["games"]
            assert "$$" not in seen(model)[1] and "-= Bedroom =-" in seen(model)[1]

            (file,) = tmp_path.glob("games/*.z8")
            gold = json.loads(file.with_suffix(".json").read_text())["metadata"]["walkthrough"]
            outcome, model = await episode(workflow, {"game": str(file)}, act(*gold))
            assert outcome.items() >= {("reward", 1), ("success", 1), ("turns", len(gold))}
            assert gold[0] in seen(model)[1].rpartition("Actions: ")[2]
            assert 0 < (await episode(workflow, row, act(*gold[:3], "look")))[0]["reward"] < 1
            with pytest.raises(RuntimeError, match="`settings` has rooms"):
                await episode(workflow, {"seed": 1, "settings": {"rooms": 2}}, ["look"])
            return games()

    assert have_ended(asyncio.run(episodes()))
    check_examples("textworld")
    for bad in [{}, {"game": "none.z8"}, row | {"challenge": "chess"}, row | {"settings": "big"}]:
        with pytest.raises(DataError):
            built_in("textworld").check_row(bad)


KITCHEN = """(define (problem kitchen) (:domain alfred)
(:objects agent1 - agent  Apple_bar_1 - object  CounterTop_bar_1 Fridge_bar_1 - receptacle
  AppleType - otype  CounterTopType FridgeType - rtype  loc_bar_1 loc_bar_2 loc_bar_3 - location)
(:init (atLocation agent1 loc_bar_1) (objectType Apple_bar_1 AppleType) (pickupable Apple_bar_1)
  (receptacleType CounterTop_bar_1 CounterTopType) (receptacleAtLocation CounterTop_bar_1 loc_bar_2)
  (receptacleType Fridge_bar_1 FridgeType) (receptacleAtLocation Fridge_bar_1 loc_bar_3) (openable Fridge_bar_1)
  (canContain FridgeType AppleType) (canContain CounterTopType AppleType)
  (inReceptacle Apple_bar_1 CounterTop_bar_1) (objectAtLocation Apple_bar_1 loc_bar_2))
(:goal (and (inReceptacle Apple_bar_1 Fridge_bar_1))))"""


def test_alfworld(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    alfworld = pytest.importorskip("alfworld")
    grammar = Path(alfworld.ALFRED_TWL2_PATH).read_text().replace("UNKNOWN GOAL", "put an apple in the fridge")
    game = {"pddl_domain": Path(alfworld.ALFRED_PDDL_PATH).read_text(), "grammar": grammar, "pddl_problem": KITCHEN}
    (tmp_path / "game.tw-pddl").write_text(json.dumps(game))
    monkeypatch.setattr(alfworld, "ALFWORLD_DATA", str(tmp_path))
    row = {"game": "game.tw-pddl"}
    gold = ["go to countertop 1", "take apple 1 from countertop 1", "go to fridge 1", "open fridge 1"]

    outcome, model = play(built_in("alfworld"), row, act("fly", *gold, "Move apple 1 to fridge 1."))
    assert outcome.items() >= {("reward", 1), ("success", 1), ("turns", 6)}
    assert "put an apple in the fridge" in seen(model)[1] and gold[0] in seen(model)[1]
    assert seen(model)[3].startswith("Nothing happens.")
    assert play(built_in("alfworld", max_turns=5), row, act(*gold, "xyzzy"))[0]["reward"] == 0
    with pytest.raises(DataError, match="alfworld-download"):
        built_in("alfworld").check_row({"game": "other.tw-pddl"})
