import math

import pytest
from gymnasium.spaces import Box, Discrete

from burnish.skills import (
    Controller,
    CoordinatedSet,
    Curriculum,
    Group,
    Perceptor,
    Population,
    Scenario,
    Selector,
    Sensor,
    Skill,
    Teacher,
    approach,
)
from tests.skills.toys import Clock, Doors, Levers, Line, Mortals, agent


def skill(name="s", **teacher):
    return Skill(name, Teacher(**teacher))


def cycle():
    inner = Selector("inner", [Skill("s")])
    inner.children.append(outer := Selector("outer", [inner]))
    return outer


class Misspelt(Teacher):
    def rewards(self, s, action):
        return 1


FAULTS = [
    (Clock, cycle, {}, "Selector `outer` contains itself: outer > inner > outer"),
    (Clock, lambda: Selector("pick", [Skill("s"), Skill("S")]), {}, "Two different parts are named `S`"),
    (Clock, lambda: Skill("../s"), {}, "name must be"),
    (Clock, lambda: skill(sensors=["tmie"]), {}, "Skill `s`: There is no sensor `tmie`. Did you mean `time`"),
    (Clock, lambda: skill(reward=lambda s, a: s.heat), {}, "Skill `s`: There is no sensor `heat`"),
    (
        Clock,
        lambda: Skill("s", approach("time", 99, 1).then(approach("heat", 0, 1))),
        {},
        "Skill `s`: Its goal.*`heat`",
    ),
    (Clock, skill, {"sensors": [Sensor("far", 2)]}, "Sensor `far`: There is nothing at 2"),
    (Doors, skill, {"sensors": ["bets"]}, "Sensor `bets`: .* Did you mean `best`"),
    (Clock, skill, {"sensors": ["a", "a"]}, "Two sensors or perceptors are named `a`"),
    (Clock, skill, {"sensors": ["reward"]}, "`reward` is taken"),
    (Clock, skill, {"perceptors": [Perceptor("p", lambda s: s.q), Perceptor("q", abs)]}, "Perceptor `p`: .*`q`"),
    (Clock, skill, {"perceptors": [Perceptor("p", lambda s: 1 / (s.time - 2))]}, "Perceptor `p`: ZeroDivisionError"),
    (
        Clock,
        lambda: skill(action_space=Discrete(2)),
        {},
        r"Skill `s`: It acts in Discrete\(2\), but the simulator takes",
    ),
    (Clock, lambda: skill(action_space=Box(-10, 9, (1,))), {}, "Skill `s`: It acts in"),
    (Clock, lambda: skill(transform=lambda s, a: [1, 2]), {}, "Skill `s`: Its action must be in Box"),
    (Doors, lambda: Controller("c", lambda s: 3), {}, r"Controller `c`: Its action must be in Discrete\(3\), but is 3"),
    (Doors, lambda: Controller("c", lambda s: 0.5), {}, "Controller `c`: Its action must be in"),
    (
        Clock,
        lambda: Group("g", [Skill("s"), Controller("c", abs)]),
        {},
        "Skill `s`: Its teacher needs an `action_space`",
    ),
    (Clock, lambda: skill(observe=lambda s: [0] * (1 + s.step)), {}, "Skill `s`: The number of values"),
    (
        Clock,
        lambda: skill(reward=lambda s, a: math.inf if s.time > 2 else 0),
        {},
        "Skill `s`: The reward is inf at step 3",
    ),
    (Clock, lambda: skill(reward=lambda s, a: None), {}, "Skill `s`: TypeError"),
    (
        Clock,
        skill,
        {"perceptors": [Perceptor("p", lambda s: math.nan if s.time else 0.0)]},
        "Skill `s`: `p` is not finite",
    ),
    (Clock, lambda: Controller("c", lambda s: math.nan), {}, "Controller `c`: Its action is not finite"),
    (Doors, lambda: skill(mask=lambda s: ~s.action_mask), {}, "Skill `s`: Its mask leaves no legal action"),
    (Doors, lambda: skill(mask=lambda s: [True]), {}, "Skill `s`: Its mask must be 3 truth values"),
    (Clock, lambda: skill(mask=lambda s: [True]), {}, "Skill `s`: A mask is for discrete actions"),
    (Clock, lambda: Selector("p", [Skill("s")], Teacher(mask=lambda s: [0])), {}, "Selector `p`: Its mask leaves no"),
    (Clock, lambda: Selector("p", [Skill("s")], choose=lambda s: "t"), {}, "Selector `p`: It has no child `t`"),
    (Clock, lambda: Selector("p", [Skill("s")], hold=None), {}, "Selector `p`: `s` would never give way"),
    (Clock, lambda: Controller("c", abs, Teacher(mask=abs)), {}, "Controller `c`: Its teacher has `mask`"),
    (Clock, lambda: Skill("s", Misspelt), {}, "Skill `s`: Nothing calls the teacher's `rewards`"),
    (Clock, lambda: skill(rewrad=abs), {}, "Did you mean `reward`"),
    (Clock, lambda: Skill("s", learning_rat=1), {}, "Skill `s`: .*Did you mean `learning_rate`"),
    (Clock, lambda: Skill("s", gamma=2), {}, "Skill `s`: `gamma` is 2"),
    (Clock, lambda: Selector("p", [Skill("s"), Skill("t", algorithm="dqn")]), {}, "Skill `t`: DQN cannot act in Box"),
    (Clock, skill, {"scenarios": Curriculum([Scenario("a"), Scenario("b")])}, "Skill `s`: Its curriculum advances on"),
    (Line, skill, {"scenarios": [Scenario("a"), Scenario("b", target="x")]}, "Skill `s`: its simulator failed"),
    (Mortals, skill, {}, "Skill `s`: The simulator has several agents"),
    (Mortals, lambda: CoordinatedSet("t", {"short": Skill("s")}), {}, "Set `t`: It has the members"),
    (Mortals, lambda: Population("t"), {"sensors": [Sensor("x", 0, agents="lnog")]}, "Sensor `x`.*Did you mean `long`"),
    (Clock, lambda: Population("t", agents=["a", "b"]), {}, "Population `t`: .*must join the actions"),
    (Levers, lambda: Population("t", Teacher(observe=lambda s: s.y)), {}, "Skill `t`: There is no sensor `y`"),
]


@pytest.mark.parametrize(("env", "root", "options", "message"), FAULTS, ids=[each[-1][:40] for each in FAULTS])
def test_a_fault_is_named_before_anything_is_trained(env, root, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        agent(env, root(), tmp_path, **options).train()
    assert not (tmp_path / "skills").exists()


def test_each_faulty_part_is_named_once():
    root = Selector("pick", [skill("a", observe=lambda s: s.u), skill("fine"), Controller("b", lambda s: s.v)])
    with pytest.raises(ValueError) as caught:
        agent(Clock, root).validate()
    assert [line.split(":")[0] for line in str(caught.value).splitlines()] == ["Skill `a`", "Controller `b`"]
