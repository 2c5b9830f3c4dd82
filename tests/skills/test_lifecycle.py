"""Resuming, retraining, and what counts as a change."""

import json
import os
import shutil
import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest
from gymnasium.spaces import Box

from burnish.skills import (
    Controller,
    CoordinatedSet,
    Curriculum,
    Group,
    Perceptor,
    Scenario,
    Selector,
    Simulator,
    Skill,
    SkillError,
    Teacher,
    approach,
)
from burnish.skills.fingerprints import fingerprint
from burnish.skills.ledger import Ledger
from tests.runs.files import read_files, write_files
from tests.skills.tools import weights
from tests.skills.toys import Doors, Levers, Line, agent


class Smoothed:
    value = 0.0

    def __call__(self, s):
        self.value += 0.5 * (s.x - self.value)
        return self.value


def tree(folder, gain=1.0, tolerance=0.3, steps=128, **options):
    stages = [Scenario("near", target=0), Scenario("anywhere", target=(-1, 1)), Scenario("far", target={-2, 2})]
    aim = Skill("aim", Teacher(action_space=Box(-1, 1, (1,))), hold=2)
    children = [
        Skill("reach", approach("x", "target", tolerance), scenarios=Curriculum(stages, 0.5, 6), steps=steps),
        Group("cascade", [aim, Skill("follow", memory="gru", sequence_length=4)]),
        Controller("p", lambda s: gain * (s.target - s.x)),
    ]
    options = {
        "steps": 128,
        "save_steps": 30,
        "logging_steps": 30,
        "perceptors": [Perceptor("smooth", Smoothed)],
    } | options
    return agent(Line, Selector("pick", children, hold=3, steps=256), folder, **options)


SKILLS = ["reach", "follow", "aim", "pick"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder, order = tmp_path_factory.mktemp("unbroken"), []
    tree(folder).train(workers=1, callbacks=[lambda name, _: order.append(name)])
    assert list(dict.fromkeys(order)) == SKILLS
    return folder


@pytest.fixture
def folder(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def history(folder, skill):
    lines = (folder / "skills" / skill / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"steps_per_second": 0} for line in lines]


def same(folder, other, skills=SKILLS):
    return [bool((weights(folder, skill) == weights(other, skill)).all()) for skill in skills]


def stop_in(skill, lines=3):
    seen = []

    def callback(name, metrics):
        seen.append(name)
        if seen.count(skill) == lines:
            raise KeyboardInterrupt

    return callback


def test_a_run_that_is_interrupted_in_every_skill_ends_as_an_unbroken_one(unbroken, tmp_path, caplog):
    for skill in SKILLS:
        with pytest.raises(KeyboardInterrupt):
            tree(tmp_path).train(workers=1, callbacks=[stop_in(skill)])
        assert tree(tmp_path).status()[skill] == "interrupted"
    with pytest.raises(SkillError, match="Selector `pick` is interrupted"):
        tree(tmp_path).export(tmp_path / "export")
    tree(tmp_path).train(workers=1)
    assert all(same(tmp_path, unbroken)) and "played again" not in caplog.text
    assert all(history(tmp_path, skill) == history(unbroken, skill) for skill in SKILLS)
    assert history(tmp_path, "reach")[-1]["stage"] > 0


@pytest.mark.parametrize(
    ("env", "root"), [(Doors, Skill("s")), (Levers, CoordinatedSet("s", {"a": Skill("a"), "b": Skill("b")}))]
)
def test_masks_and_teams_resume_exactly(env, root, tmp_path):
    make = partial(agent, env, root, steps=128, save_steps=20, logging_steps=20)
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path / "broken").train(callbacks=[stop_in("s")])
    assert same(*(make(tmp_path / name).train().output_dir for name in ("broken", "whole")), ["s"]) == [True]


def test_independent_skills_train_at_once_in_other_processes_to_the_same_weights(unbroken, tmp_path):
    children, psutil = [], pytest.importorskip("psutil")

    def count(name, metrics):
        children.append(
            sum(
                "spawn_main" in str(each.cmdline()) for each in psutil.Process().children() if each.status() != "zombie"
            )
        )

    tree(tmp_path).train("reach", "follow", workers=2, callbacks=[count])
    assert children[0] == 2 and all(same(tmp_path, unbroken, ["reach", "follow"]))
    assert tree(tmp_path).status() == {"reach": "trained", "follow": "trained", "aim": "untrained", "pick": "untrained"}


def test_skills_in_other_processes_save_when_the_run_is_interrupted(tmp_path):
    reported = {}

    def stop_once_both_train(name, metrics):
        reported[name] = metrics["step"]
        if len(reported) == 2:
            raise KeyboardInterrupt

    root = Selector("pick", [Skill("a"), Skill("b")], choose=lambda s: "a")
    with pytest.raises(KeyboardInterrupt):
        agent(Line, root, tmp_path, steps=10**9, logging_steps=30).train(workers=2, callbacks=[stop_once_both_train])
    assert all(Ledger(tmp_path).steps(name) >= steps > 0 for name, steps in reported.items())


def test_code_that_cannot_go_to_another_process_trains_here(tmp_path):
    lock, seen = threading.Lock(), set()
    teacher = Teacher(reward=lambda s, action: seen.add(os.getpid()) or lock.locked())
    root = Selector("pick", [Skill("a", teacher), Skill("b", teacher)], choose=lambda s: "a")
    line = agent(Line, root, tmp_path, steps=1).train()
    assert line.status() == {"a": "trained", "b": "trained"} and seen == {os.getpid()}


def test_a_trained_agent_is_left_alone(folder, unbroken):
    tree(folder).train(callbacks=[lambda *_: pytest.fail("it trained")])
    assert all(same(folder, unbroken))


def test_retraining_one_skill_freezes_the_rest_and_leaves_the_selector_stale(folder, unbroken, tmp_path, caplog):
    changed = tree(folder, tolerance=0.1)
    with pytest.raises(SkillError, match=r"Skill `reach` is stale.*the teacher of `reach`"):
        changed.train()
    changed.retrain("reach")
    assert same(folder, unbroken) == [False, True, True, True]
    assert (folder / "replaced/reach.1/agent.safetensors").read_bytes() == (
        unbroken / "skills/reach/agent.safetensors"
    ).read_bytes()
    assert changed.status() == {"reach": "trained", "follow": "trained", "aim": "trained", "pick": "stale"}
    assert "Selector `pick` is stale" in caplog.text
    assert "the weights of `reach`" in changed.evaluate(episodes=1).notes[0]
    for refused in (changed.train, changed.player, partial(changed.export, tmp_path / "export")):
        with pytest.raises(SkillError, match="Selector `pick` is stale"):
            refused()
    changed.retrain("pick")
    assert all(same(folder, tree(tmp_path / "new", tolerance=0.1).train(workers=1).output_dir))


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        ({"gain": 2.0}, ["pick"]),
        ({"seed": 1}, SKILLS),
        ({"perceptors": [Perceptor("smooth", lambda s: s.x)]}, SKILLS),
        ({"scenarios": Scenario("default", target=1)}, ["follow", "aim", "pick"]),
        ({"logging_steps": 5, "num_envs": 2}, []),
    ],
)
def test_what_a_change_makes_stale(change, stale, folder, unbroken):
    changed = tree(folder, **change)
    assert [name for name, status in changed.status().items() if status != "trained"] == stale
    assert set(changed.accept(*SKILLS).status().values()) == {"trained"} and all(same(folder, unbroken))


def test_more_steps_go_on_from_the_checkpoint(folder):
    before = history(folder, "reach")
    longer = tree(folder, steps=200).train()
    assert history(folder, "reach")[: len(before)] == before and history(folder, "reach")[-1]["step"] >= 200
    assert longer.status()["pick"] == "stale"


def test_a_missing_checkpoint_is_an_error(folder, unbroken):
    shutil.rmtree(folder / "skills" / "follow")
    for call in (tree(folder).train, tree(folder).evaluate, partial(tree(folder).retrain, "pick")):
        with pytest.raises(SkillError, match="Skill `follow`: Its checkpoint is missing"):
            call()
    assert set(tree(folder).retrain("follow").status().values()) == {"trained"}  # the same seed gives the same weights


def test_another_runs_output_is_never_written_over(folder, unbroken):
    def train_too(*_):
        with pytest.raises(ValueError, match="Another run is training"):
            tree(folder).train()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tree(folder, steps=200).train(callbacks=[train_too])
    (folder / "skills.json").unlink()
    with pytest.raises(ValueError, match="holds another run"):
        tree(folder).train()
    assert all(same(folder, unbroken))


def test_retrain_neither_moves_nor_overwrites_user_files(folder):
    user_files = {"skills.lock": "user", "skills/pick/notes/plan.txt": "user"}
    write_files(folder, user_files)
    tree(folder).retrain("pick")
    assert {name: (folder / name).read_text() for name in user_files} == user_files
    assert (folder / "replaced/pick.1/report.html").exists()

    write_files(folder / "new", {"skills/pick/report.html": "user"})
    with pytest.raises(ValueError, match=r"could overwrite: report\.html"):
        tree(folder / "new").train()
    assert read_files(folder / "new") == {"skills/pick/report.html": "user"}


def test_a_kill_between_a_first_checkpoint_and_its_entry_is_resumed(unbroken, tmp_path):
    with mock.patch.object(Ledger, "note", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        tree(tmp_path).train("reach")
    assert (tmp_path / "skills/reach/agent.safetensors").exists()
    assert same(tree(tmp_path).train("reach").output_dir, unbroken, ["reach"]) == [True]


def test_one_member_is_retrained_while_its_set_is_frozen(tmp_path):
    def team(reward):
        return agent(Levers, CoordinatedSet("t", {"a": Skill("a"), "b": Skill("b", Teacher(reward=reward))}), tmp_path)

    def acts(levers):
        return {name: action[0] for name, action in levers.player().act([1.0]).items()}

    before = acts(team(None).train())
    changed = team(lambda s, action: s.x)
    with pytest.raises(SkillError, match="the teacher of `b`"):
        changed.retrain("a")
    after = acts(changed.retrain("b"))
    assert after["a"] == before["a"] and after["b"] != before["b"]
    shutil.rmtree(tmp_path / "replaced")
    assert acts(changed.retrain("a"))["b"] == after["b"]


def test_fingerprints_are_a_stored_format(unbroken):
    assert fingerprint(np.float32(0.5), np.arange(2, dtype="<i4"), {"b": {2, 1}}, Box(0, 1, (2,))) == "6074cdcf9792e80b"
    basis = json.loads((unbroken / "skills.json").read_text())["lessons"]["reach"]["basis"]
    del basis["the perceptor `smooth`"]  # bytecode differs between Pythons
    assert fingerprint(basis) == "fe3a3b1eb1e2996e"


def test_a_trained_agent_needs_no_simulator_to_act(folder):
    offline = tree(folder)
    offline.simulator = Simulator(lambda: pytest.fail("it was started"))
    assert offline.player().act([0.5, 0]) == tree(folder).player().act([0.5, 0])


def test_a_fingerprint_follows_code_and_the_values_that_it_reads():
    def of(source):
        exec(source, names := {"__name__": "a_script"})
        return fingerprint(names["f"])

    base = "K = {'p': 2}\ndef g(x): return x * K['p']\n"
    base += "class F:\n def __call__(self, s): return g(s.x) + self.b\nf = F(); f.b = 1"
    assert of(base) == of("# a comment\n\nunused = 3\n" + base)
    edits = [("2", "3"), ("x * K", "x / K"), ("s.x", "s.y"), ("b = 1", "b = 2"), ("+ self", "- self")]
    assert len({of(base), *(of(base.replace(*edit)) for edit in edits)}) == 6
