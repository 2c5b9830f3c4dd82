"""What the learner is given, against values worked by hand."""

import json
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from burnish.skills import (
    Coach,
    Controller,
    CoordinatedSet,
    Curriculum,
    Group,
    Population,
    Scenario,
    Selector,
    Skill,
    Teacher,
    approach,
    avoid,
)
from tests.skills.tools import rollouts
from tests.skills.toys import Clock, Doors, Line, Mortals, agent

ONE_ROLLOUT = {"steps": 1, "num_envs": 1, "gamma": 0.5}


def first_rollouts(env, root, folder, **options):
    with rollouts() as seen:
        agent(env, root, folder, **{"sensors": Clock.sensors} | ONE_ROLLOUT | options).train()
    return seen


def transitions(rollout, member=0):
    """The first environment's time, reward and discount, in each live step."""
    live = rollout.live[:-1, 0, member]
    columns = rollout.observations["observation"][:-1, 0, member, 0], rollout.rewards[:, 0, member]
    return np.stack([*columns, rollout.discounts[:, 0, member]], 1)[live].tolist()


def lines(folder, skill):
    return [json.loads(line) for line in (folder / "skills" / skill / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("terminates", "last_discount"), [(True, 0), (False, 0.5**2)])
def test_a_selector_discounts_by_how_long_its_choice_ran(terminates, last_discount, tmp_path):
    root = Selector("pick", [Controller("c", lambda s: 0)], hold=3)
    (rollout,) = first_rollouts(partial(Clock, 5, terminates), root, tmp_path, n_steps=3)
    assert transitions(rollout) == [[0, 1 + 2 / 2 + 3 / 4, 0.5**3], [3, 4 + 5 / 2, last_discount]]
    assert rollout.observations["observation"][2, 0, 0, 0] == 5 or terminates  # what a time limit bootstraps from
    assert lines(tmp_path, "pick")[0]["step"] == 5 and lines(tmp_path, "pick")[0]["mean_return"] == 15


def test_choices_of_different_lengths_share_a_batch(tmp_path):
    children = [Controller(f"c{steps}", lambda s: 0, Teacher(max_steps=steps)) for steps in (1, 3)]
    root = Selector("pick", children, Teacher(reward=lambda s, child: 1 + (child == "c3")), hold=None)
    (rollout,) = first_rollouts(partial(Clock, 90), root, tmp_path, num_envs=4)
    is_long = rollout.draws["action"][..., 0] == 1
    assert (is_long.any(1) & ~is_long.all(1)).any()
    assert (rollout.discounts == np.where(is_long, 1 / 8, 1 / 2)).all()
    assert (rollout.rewards == np.where(is_long, 2 + 1 + 1 / 2, 1)).all()
    assert (np.diff(rollout.observations["observation"][..., 0], axis=0) == np.where(is_long, 3, 1)).all()


@pytest.mark.parametrize(
    ("teacher", "expected"),
    [
        (approach("time", 2, 0.5), [[0, 1 / 3, 0.5], [1, 1 + 0.5 / (1 - 0.5), 0]]),  # it scores 1 for ever after
        (avoid("time", above=2), [[0, 1, 0.5], [1, 0, 0]]),
        (Teacher(terminate=lambda s: s.time == 2), [[0, 1, 0.5], [1, 2, 0]]),
        (Teacher(max_steps=2, reward=lambda s, action: -s.reward), [[0, -1, 0.5], [1, -2, 0.5]]),
    ],
)
def test_a_teacher_sets_rewards_and_endings(teacher, expected, tmp_path):
    (rollout,) = first_rollouts(Clock, Skill("s", teacher), tmp_path, n_steps=3)
    assert np.allclose(transitions(rollout), expected)


def test_a_policy_sees_how_far_its_goal_has_come(tmp_path):
    goal = approach("time", 2, 0.1).then(approach("time", 9, 0.1))
    (rollout,) = first_rollouts(Clock, Skill("s", Teacher(goal=goal, sensors=["time"])), tmp_path, n_steps=4)
    assert rollout.observations["observation"][:4, 0, 0].tolist() == [[0, 0], [1, 0], [2, 1], [3, 1]]


def test_a_teacher_transforms_both_ways_and_has_its_own_state_in_each_episode(tmp_path):
    class Stateful(Teacher):
        action_space, looks, rewarded = Discrete(2), 0, 0

        def observe(self, s):
            self.looks += 1
            return [self.looks, s.last, self.rewarded]

        def mask(self, s):
            return [s.time % 2 == 0, s.time % 2 == 1]

        def transform(self, s, action):
            return 5 + action

        def reward(self, s, action):
            self.rewarded += 1
            return 10 * self.rewarded + action

    (rollout,) = first_rollouts(partial(Clock, 3), Skill("s", Stateful), tmp_path)
    live = rollout.live[:-1]
    assert rollout.observations["observation"][:-1][live].tolist() == [[1, 0, 0], [2, 5, 0], [3, 6, 0]] * 2
    assert rollout.rewards[live].tolist() == [10, 21, 30] * 2


def test_a_follower_trains_first_on_random_set_points_and_is_judged_on_the_one_it_was_given(tmp_path):
    leader = Skill("aim", Teacher(action_space=Box(2, 3, (1,)), transform=lambda s, action: 2 * action))
    follower = Skill("follow", Teacher(reward=lambda s, action: s.aim))
    first, second = first_rollouts(Clock, Group("g", [leader, follower]), tmp_path, num_envs=4, n_steps=40)
    seen, live = first.observations["observation"][:-1], first.live[:-1]
    assert (seen.shape[-1], second.observations["observation"].shape[-1]) == (3, 2)
    assert (first.rewards[live] == seen[live][:, 2]).all()
    assert 4 <= first.rewards[live].min() < 4.5 and 5.5 < first.rewards[live].max() <= 6


def test_each_member_has_its_own_steps_and_the_coachs_reward(tmp_path):
    coach = Coach(reward=lambda s, actions: 100)
    short = [[0, 101, 0.5], [1, 101, 0]]
    long = [[time, 110, 0.5] for time in range(4)]
    team = CoordinatedSet("team", {"short": Skill("s"), "long": Skill("l")}, coach)
    assert list(map(transitions, first_rollouts(Mortals, team, tmp_path / "set", n_steps=5))) == [short, long]
    (shared,) = first_rollouts(Mortals, Population("all", coach=coach), tmp_path / "all", n_steps=5)
    assert [transitions(shared, member) for member in range(2)] == [short, long]
    assert lines(tmp_path / "all", "all")[0]["mean_return/long"] == 440


@pytest.mark.parametrize("algorithm", ["mappo", "mat", "dqn"])
def test_a_team_trains_with_any_algorithm_under_a_selector(algorithm, tmp_path):
    idle = CoordinatedSet("idle", dict.fromkeys(Mortals.possible_agents, Controller("rest", lambda s: 0)))
    root = Selector("pick", [Population("all", algorithm=algorithm), idle], Teacher(observe=lambda s: s.step))
    found = agent(Mortals, root, tmp_path, steps=16).train().evaluate("all", episodes=1)["default"]
    assert found["mean_return"] == (2 + 40) / 2 and found["ended"] == {"time limit": 1}


@pytest.mark.parametrize("options", [{"n_steps": 32}, {"algorithm": "dqn", "learning_starts": 50, "n_step": 1}])
def test_a_skill_learns_from_categories_within_the_simulators_mask(options, tmp_path):
    doors = agent(Doors, Skill("s", **options), tmp_path, steps=1000, gamma=0.1, learning_rate=0.02)
    assert doors.train().evaluate(episodes=5)["default"]["mean_return"] == 6


def test_a_selector_learns_which_child_suits_and_logs_what_evaluation_reports(tmp_path):
    children = [Controller("left", lambda s: -0.4), Controller("right", lambda s: 0.4)]
    root = Selector("pick", children, Teacher(success=lambda s: abs(s.x) < 0.3))
    line = agent(Line, root, tmp_path, steps=2000, n_steps=32, gamma=0.5, learning_rate=0.02, logging_steps=500)
    found = line.train().evaluate()["default"]
    assert found["success_rate"] == 1
    first, *_, last = lines(tmp_path, "pick")
    assert first["success_rate"] < last["success_rate"] == last["scenario/default/success_rate"]
    assert last["ended/time limit"] == last["episodes"] and last["acted/left"] + last["acted/right"] == pytest.approx(1)
    assert abs(last["scenario/default/sensors/x/mean"]) < 0.2
    assert json.loads((tmp_path / "skills/pick/report.json").read_text())["scenarios"]["default"].keys() == found.keys()


def test_a_curriculum_moves_on_only_when_its_rate_is_reached(tmp_path, caplog):
    stages = [Scenario(f"to {target}", target=target) for target in (1, 2, 3)]
    teacher = Teacher(max_steps=1, success=lambda s: s.target == 1, sensors=["target"])
    root = Skill("s", teacher, scenarios=Curriculum(stages, success_rate=1, episodes=3))
    (rollout,) = first_rollouts(Line, root, tmp_path, sensors=Line.sensors, n_steps=16)
    assert [target for target, _, _ in transitions(rollout)] == [1, 1, 1, 2, 2, 2, 2, 2]
    assert lines(tmp_path, "s")[-1]["stage"] == 1
    assert "Skill `s` ran out of `steps` in stage 2 of 3" in caplog.text
