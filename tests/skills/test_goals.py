import json
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.skills import Curriculum, Goal, Readings, Scenario, approach, avoid, maintain, maximise, minimise
from burnish.skills.scenarios import Course

close = partial(pytest.approx, abs=1e-12)


def follow(goal, **series):
    goal = goal.start()
    rows = zip(*series.values(), strict=True)
    return goal, [goal.update(Readings(dict(zip(series, row, strict=True)))) for row in rows]


def test_approach_scores_nearness_and_stays_reached():
    goal, scores = follow(approach("x", 10, tolerance=1), x=[1.0, 7.0, 9.5, 0.0])
    assert scores == close([1 / 10, 1 / 4, 1, 1])
    assert goal.reached and goal.met


def test_a_target_may_be_a_sensor_or_a_point():
    assert follow(approach("x", "y", 1), x=[1.0], y=[4.0])[1] == close([1 / 4])
    assert follow(approach("x", [3, 4], 1), x=[np.zeros(2)])[1] == close([1 / 6])


def test_maintain_needs_a_share_of_the_steps_or_some_in_a_row():
    series = [0.0, 0.5, 3.0, 0.0, 1.0]
    goal, scores = follow(maintain("x", 0, 1), x=series)
    assert scores == close([1, 2 / 3, 1 / 4, 1, 1 / 2])
    assert goal.met and not goal.reached
    assert not follow(maintain("x", 0, 1, share=0.9), x=series)[0].met
    assert not follow(maintain("x", 0, 1, steps=3), x=series)[0].met
    assert follow(maintain("x", 0, 1, steps=3), x=[*series, 0.0])[0].reached


def test_avoid_falls_over_its_margin_and_fails_for_good():
    goal, scores = follow(avoid("x", below=-10, above=10, margin=4), x=[0.0, 9.0, -8.0, 10.0, 0.0])
    assert scores == close([1, 1 / 4, 1 / 2, 0, 0])
    assert goal.failure == "failed to avoid x" and not goal.met
    assert follow(avoid("x", near=[0, 0], tolerance=1, margin=8), x=[np.array([3, 4])])[1] == close([1 / 2])
    assert follow(avoid("x", above=2), x=[np.array([0, 3])])[0].failure
    assert follow(avoid("x", above=2), x=[np.nan])[0].failure


def test_maximise_and_minimise_are_linear_between_their_bounds():
    high, up = follow(maximise("x", 10, 20, enough=15), x=[0, 12, 30])
    low, down = follow(minimise("x", 10, 20, enough=15), x=[0, 12, 30])
    assert up == close([0, 0.2, 1]) and down == close([1, 0.8, 0])
    assert (high.met, low.met) == (False, True)  # the mean is 14


def test_and_takes_the_mean_and_waits_for_all():
    both = approach("x", 0, 1) & approach("y", 0, 1) & avoid("x", above=9)
    goal, scores = follow(both, x=[3.0, 0.0], y=[3.0, 4.0])
    assert scores == close([(1 / 4 + 1 / 4 + 1) / 3, (1 + 1 / 5 + 1) / 3])
    assert goal.progress() == [True, False] and not goal.reached
    assert follow(both, x=[0.0, 5.0], y=[3.0, 0.0])[0].reached
    failed, scores = follow(both, x=[9.0], y=[0.0])
    assert failed.failure and scores == [0]


def test_or_takes_the_best_and_fails_only_when_all_have():
    assert follow(approach("x", 0, 1) | approach("x", 10, 1), x=[3.0, 6.0, 10.0])[1] == close([1 / 4, 1 / 5, 1])
    either = avoid("x", above=1) | avoid("y", above=1)
    assert follow(either, x=[2.0], y=[0.0])[0].met
    assert follow(either, x=[2.0, 0.0], y=[0.0, 2.0])[0].failure


def test_then_counts_a_goal_only_after_the_one_before():
    goal, scores = follow(approach("x", 0, 1).then(approach("x", 10, 1)), x=[10.0, 0.0, 6.0])
    assert scores == close([1 / 11 / 2, 1 / 2, (1 + 1 / 5) / 2])
    assert goal.progress() == [True] and not goal.met


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: maintain("x", 0, 1).then(approach("x", 1, 1)), "must come to an end"),
        (lambda: approach("x", 0, 0), "tolerance"),
        (lambda: avoid("x"), "Say what `x` avoids"),
        (lambda: maximise("x", 1, 1), "less than"),
        (lambda: approach("x", 0, 1) and approach("y", 0, 1), "Combine goals with `&`"),
        (lambda: Scenario("s", a=(1, 2, 3)), "Scenario `s`: `a` must be"),
        (lambda: Scenario("s", a=(2, 1)), "low, high"),
        (lambda: Scenario("s", a=set()), "nothing to choose"),
        (lambda: Curriculum([Scenario("s"), Scenario("s")]), "same name"),
        (lambda: Curriculum([Scenario("s")], success_rate=80), "from 0 to 1"),
    ],
)
def test_nonsense_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


numbers = st.floats(-5, 5)
goals = st.recursive(
    st.one_of(
        st.builds(lambda at: approach("x", at, 1), numbers),
        st.builds(lambda at: maintain("x", at, 2, steps=2), numbers),
        st.builds(lambda at: avoid("x", above=at, margin=1), numbers),
        st.just(minimise("x", -1, 1, enough=0)),
    ),
    lambda inner: st.builds(
        lambda a, b, how: a & b if how == 0 else a.then(b) if how == 1 and a.can_be_reached else a | b,
        *(inner, inner, st.integers(0, 2)),
    ),
    max_leaves=5,
)


@given(goals, st.lists(numbers, min_size=1, max_size=8))
def test_any_goal_scores_from_0_to_1_and_survives_json(goal, series):
    followed, scores = follow(goal, x=series)
    assert all(0 <= score <= 1 for score in scores)
    assert not followed.reached or (followed.met and not followed.failure)
    assert follow(Goal.from_json(json.loads(json.dumps(goal.to_json()))), x=series)[1] == scores
    assert follow(goal, x=series)[1] == scores


def test_a_scenario_has_constants_ranges_and_sets():
    scenario, random = Scenario("s", name="a", vector=[1, 2], span=(3, 5), pick={"u", "v"}, whole=range(2)), 0
    random = np.random.default_rng(random)
    drawn = [scenario.draw(random) for _ in range(200)]
    assert all(each["name"] == "a" and each["vector"] == [1, 2] for each in drawn)
    assert {each["pick"] for each in drawn} == {"u", "v"} and {each["whole"] for each in drawn} == {0, 1}
    assert np.quantile([each["span"] for each in drawn], [0, 0.5, 1]) == pytest.approx([3, 4, 5], abs=0.2)


def test_a_curriculum_advances_on_a_full_window_of_its_own_episodes():
    course = Course(Curriculum([Scenario(name) for name in "abc"], success_rate=0.75, episodes=4))
    stages = []
    for stage, success in [
        (0, 1),
        (0, 1),
        (0, 0),
        (0, 0),
        (0, 1),
        (0, 1),
        (0, 1),
        *[(0, 1)] * 4,
        *[(1, 1)] * 4,
        (2, 1),
    ]:
        course.note(stage, success)
        stages.append(course.stage)
    assert stages == [0] * 6 + [1] * 8 + [2] * 2
