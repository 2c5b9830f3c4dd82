"""Programmed agents, whose every step can be worked out."""

import json
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
from gymnasium import spaces

from burnish.skills import (
    Coach,
    Controller,
    CoordinatedSet,
    Group,
    Perceptor,
    Scenario,
    Selector,
    Sensor,
    SkillError,
    Teacher,
    approach,
    avoid,
)
from burnish.skills.sensors import Reader
from tests.skills.tools import play
from tests.skills.toys import Clock, Levers, Line, Mortals, agent


class Counter:
    def __init__(self, first=1):
        self.count = first - 1

    def __call__(self, s):
        self.count += 1
        return self.count


def actions(root, length=8, **options):
    player = agent(Clock, root, **options).player()
    first, second = (play(player, Clock(length)) for _ in range(2))
    assert str(first) == str(second)  # nothing is left over from an episode
    return [float(action[0]) for action, _ in first]


def test_sensors_name_and_scale_any_part_of_an_observation():
    space = spaces.Dict(v=spaces.Box(0, 9, (3,)), t=spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 9, (2, 2))]))
    seen = {"v": np.array([1, 2, 3]), "t": (3, np.array([[4, 5], [6, 7]]))}
    sensors = [
        Sensor("v"),
        Sensor("one", ("v", 1), scale=10, offset=1),
        Sensor("tail", ("v", slice(1, None))),
        Sensor("ends", ("v", [0, 2])),
        Sensor("gear", ("t", 0)),
        Sensor("corner", ("t", 1, 1, 0)),
    ]
    for given in (sensors, [Sensor.from_json(json.loads(json.dumps(each.to_json()))) for each in sensors]):
        values = {name: np.asarray(value).tolist() for name, value in Reader(given, space)(seen).items()}
        assert values == {"v": [1, 2, 3], "one": 21, "tail": [2, 3], "ends": [1, 3], "gear": 3, "corner": 6}
    assert sorted(Reader([], space).names) == ["t_0", "t_1", "v"]


def test_perceptors_run_in_order_and_keep_state_for_an_episode():
    perceptors = [Perceptor("count", Counter), Perceptor("sum", lambda s: s.count + s.time)]
    assert actions(Controller("c", lambda s: s.sum), 4, perceptors=perceptors) == [1, 3, 5, 7]


def test_an_action_is_clipped_and_may_be_held():
    assert actions(Controller("c", lambda s: 4 * s.time, hold=2), 6) == [0, 0, 8, 8, 9, 9]


def test_a_child_starts_afresh_whenever_it_takes_over():
    children = [Controller("up", Counter()), Controller("down", Counter(-9))]
    root = Selector("pick", children, choose=lambda s: "down" if s.time in (3, 4) else "up")
    assert actions(root) == [1, 2, 3, -9, -8, 1, 2, 3]


@pytest.mark.parametrize(("hold", "expected"), [(None, [1, 2, 3, 1, 2, 3, -9, -8]), (2, [1, 2, 3, 1, 2, -9, -8, -9])])
def test_a_choice_ends_with_its_hold_or_when_the_child_is_done(hold, expected):
    up, down = (
        Controller("up", Counter, approach("last", 3, 0.1)),
        Controller("down", Counter(-9), Teacher(max_steps=2)),
    )
    assert actions(Selector("pick", [up, down], choose=lambda s: int(s.time > 4), hold=hold)) == expected


def test_selectors_and_groups_nest():
    def constant(value):
        return Controller(f"c{value}", lambda s: value)

    leader = Selector("inner", [constant(1), constant(2)], choose=lambda s: f"c{1 + s.step % 2}")
    chain = Group(
        "chain", [leader, Controller("twice", lambda s: 2 * s.inner), Controller("sum", lambda s: s.inner + s.twice)]
    )
    root = Selector("outer", [chain, constant(7)], choose=lambda s: "chain" if s.time < 2 else "c7")
    steps = play(agent(Clock, root).player(), Clock(3))
    assert [(action[0], acting) for action, acting in steps] == [
        (3, ("chain", "c1")),
        (6, ("chain", "c2")),
        (7, ("c7",)),
    ]


def test_a_coach_adds_reward_edits_actions_and_ends_the_episode():
    coach = Coach(
        reward=lambda s, actions: 100 * len(actions),
        transform=lambda s, actions: {name: action + 1 for name, action in actions.items()},
        terminate=lambda s: s.agents["long"].time == 3 and "enough",
    )
    team = CoordinatedSet("team", {"short": Controller("s", lambda s: 0), "long": Controller("l", lambda s: 1)}, coach)
    found = agent(Mortals, team).evaluate(episodes=1)["default"]
    (trace,) = found["traces"]
    assert found["ended"] == {"enough": 1}
    assert trace["reward"] == [(201 + 210) / 2, (201 + 210) / 2, 110 / 2]
    assert trace["actions"] == {"action.short": [1, 1, None], "action.long": [2, 2, 2]}
    assert trace["sensors"]["short.time"] == [0, 1, 2, None]


def test_a_player_acts_for_the_agents_that_it_is_shown():
    team = CoordinatedSet("team", dict.fromkeys(Mortals.possible_agents, Controller("c", lambda s: s.count)))
    player = agent(Mortals, team, perceptors=[Perceptor("count", Counter(0))]).player()
    assert player.act({"long": [0, 0]}) == {"long": 0}
    assert player.act({"short": [0, 0], "long": [0, 0]}) == {"short": 0, "long": 1}
    assert player.act({"short": [0, 0]}) == {"short": 1}


def test_a_coach_may_join_actions_for_a_simulator_that_has_one():
    coach = Coach(transform=lambda s, actions: actions["p"] + actions["i"])
    assert actions(
        CoordinatedSet("pi", {"p": Controller("p", lambda s: 2), "i": Controller("i", Counter)}, coach), 3
    ) == [3, 4, 5]


def test_evaluation_counts_what_happened_in_each_scenario():
    teacher = Teacher(goal=approach("time", 4, 0.1) & avoid("last", above=5), reward=lambda s, action: -1)
    root = Selector(
        "pick", [Controller("a", lambda s: 1), Controller("b", lambda s: 6)], teacher, choose=lambda s: s.step // 2
    )
    found = agent(Clock, root).evaluate(episodes=3, traces=1)["default"]
    assert found["ended"] == {"failed to avoid last": 3} and found["success_rate"] == 0
    assert found["mean_return"] == pytest.approx((1 / 31 + 1) / 2 + (1 / 21 + 1) / 2 - 3)
    assert found["acted"] == pytest.approx({"a": 2 / 3, "b": 1 / 3})
    assert found["sensors"]["last"] == pytest.approx({"mean": 2, "std": 5.5**0.5, "min": 0, "max": 6})
    assert [trace["acting"] for trace in found["traces"]] == [["a", "a", "b"]]
    assert agent(Clock, root).evaluate("a", episodes=1)["default"]["ended"] == {"ended by simulator": 1}
    assert agent(Clock, root).evaluate("a", episodes=1, max_steps=2)["default"]["mean_return"] == 1 + 2


def test_evaluation_is_seeded_and_shows_rare_failures():
    root = Controller("p", lambda s: s.target - s.x, Teacher(success=lambda s: s.target < 0.9))
    scenarios = [Scenario("drawn", target=(0, 1)), Scenario("far", target=5)]
    report, alone = (agent(Line, root, scenarios=scenarios).evaluate(episodes=30, num_envs=count) for count in (7, 1))
    assert report == alone != agent(Line, root, scenarios=scenarios).evaluate(episodes=30, seed=1)
    assert 0.7 < report["drawn"]["success_rate"] < 1 and report["far"]["success_rate"] == 0
    assert {trace["success"] for trace in report["drawn"]["traces"]} == {True, False}


def test_the_report_stands_alone_and_keeps_text_as_text(plots, monkeypatch, tmp_path):
    monkeypatch.setattr("burnish.skills.plots.draw", plots)
    nasty = "<script src=//x>\"'$\\frac{$\x1b[2J"
    children = [Controller("a", lambda s: 1), Controller("b", lambda s: 2)]
    root = Selector("pick", children, Teacher(terminate=lambda s: s.step > 3 and nasty), choose=lambda s: s.step % 2)
    scenario = Scenario(nasty, **{nasty: nasty})
    report = agent(Clock, root, sensors=[nasty], scenarios=scenario).evaluate(episodes=2)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(report.save(tmp_path).read_text(encoding="utf-8"))
    links = [value for _, attributes in tags for name, value in attributes if name in ("src", "href")]
    assert [link[:26] for link in links] == ["#scenario-1", "data:image/png;base64,iVBO"]
    assert "script" not in dict(tags) and sum(nasty in text for text in texts) == 8
    assert "\x1b" not in str(report)
    assert json.loads((tmp_path / "report.json").read_text())["scenarios"] == report.scenarios
    with pytest.raises(ValueError, match="holds another report"):
        report.save(tmp_path)


@pytest.mark.parametrize(
    ("observation", "message"),
    [([1, 2, 3], r"shape \(3,\)"), ([np.nan, 0], "Controller `c`: Its action is not finite")],
)
def test_a_player_refuses_what_it_cannot_act_on(observation, message):
    with pytest.raises(ValueError, match=message):
        agent(Clock, Controller("c", lambda s: s.time)).player().act(observation)


def test_a_nested_action_is_fitted_part_by_part():
    make = partial(agent, Levers)
    action = make(Controller("c", lambda s: {"a": 5, "b": [0.5]})).player().act([0])
    assert Levers.action_space.contains(action) and (action["a"][0], action["b"][0]) == (1, 0.5)
    with pytest.raises(SkillError, match="Controller `c`: Its action must be in Dict"):
        make(Controller("c", lambda s: {"a": 5})).player().act([0])
