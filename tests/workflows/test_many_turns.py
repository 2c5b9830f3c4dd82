import asyncio
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.rollout.calls import episode_of
from burnish.workflows import ContextFull
from burnish.workflows.text_environment import action_in
from tests.workflows.plays import act, built_in, call, closing, episode, play, seen


class Corridor:
    instructions = "Walk."

    def __init__(self, length=10):
        self.length, self.thread = length, threading.get_ident()

    def reset(self, row, seed):
        self.place = 0
        return f"start {seed}"

    def step(self, action):
        assert threading.get_ident() == self.thread != threading.main_thread().ident
        self.place += action == "on"
        return f"at {self.place}", (action == "on") / self.length, self.place == self.length


class AsyncCorridor:
    async def reset(self, row, seed):
        return "start"

    async def step(self, action):
        return "end", 2, True


def corridor(name="Corridor", **options):
    return built_in("text_environment", environment=f"{__name__}:{name}", **options)


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("I could <action>wait</action>, but\n<ACTION> go\nnorth </action> Done.", "go north"),
        ("I use <action> tags. <action>go north", "go north"),
        ("First I think.\n\ngo north\n", "go north"),
        ("<think><action>wait</action></think>go north", "go north"),
        ("", ""),
    ],
)
def test_the_action_is_the_last_tagged_text_or_the_last_line(reply, action):
    assert action_in(reply) == action


@given(st.lists(st.text() | st.sampled_from(["<action>", "</action>", "\r", "\n", "\x00", "\u2028"])).map("".join))
def test_an_action_is_one_printable_line(reply):
    assert action_in(reply).isprintable()


def test_rewards_add_up_and_the_turns_train_as_one_sequence():
    outcome, model = play(corridor(), {"prompt": "Hurry."}, act("back", "on"))
    assert outcome == {"reward": 1, "success": 1, "turns": 11, "out_of_turns": 0, "context_full": 0}
    assert seen(model)[0].startswith("Walk.\n\n")
    assert seen(model, 2)[1:] == ["Hurry.\n\nstart 7", *act("back"), "at 0", *act("on"), "at 1"]
    assert not episode_of(turn.call for turn in model.turns).branches
    assert play(corridor("AsyncCorridor", success_reward=3), {}, ["go"])[0].items() >= {("reward", 2), ("success", 0)}


def test_a_window_keeps_the_opening_and_the_latest_turns():
    outcome, model = play(corridor(history=2, max_turns=5, system_prompt=""), {}, ["on"])
    assert seen(model) == ["start 7", "on", "at 3", "on", "at 4"]
    assert outcome == {"reward": 0.5, "success": 0, "turns": 5, "out_of_turns": 1, "context_full": 0}


def test_a_full_context_ends_the_episode_with_what_it_earned():
    room = len(play(corridor(), {}, ["on"])[1].turns[2].call.ids)
    outcome, _ = play(corridor(), {}, ["on"], context=room)
    assert outcome == {"reward": 0.3, "success": 0, "turns": 3, "out_of_turns": 0, "context_full": 1}
    with pytest.raises(ContextFull):
        play(corridor(), {}, ["on"], context=5)


@pytest.mark.parametrize("options", [{"max_turns": 0}, {"history": "2"}, {"environment_options": {"width": 1}}])
def test_bad_options_fail_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        corridor(**options)


@pytest.mark.parametrize("slow", ["making", "step"])
def test_an_environment_is_closed_after_a_timeout(slow):
    reached, closed = threading.Event(), threading.Event()

    class Slow(Corridor):
        def __init__(self):
            if slow == "making":
                reached.set()
                time.sleep(0.2)

        def step(self, action):
            reached.set()
            closed.wait(60)

        def close(self):
            closed.set()

    async def give_up():
        async with closing(built_in("text_environment", environment=Slow)) as workflow:
            running = asyncio.create_task(episode(workflow, {}, ["on"]))
            await asyncio.to_thread(reached.wait, 10)
            running.cancel()
            await asyncio.wait([running])

    asyncio.run(give_up())
    assert closed.is_set()


def divide(a: int, b: int) -> float:
    """Divide.

    Args:
        a: What to divide.
        b: What to divide by.
    """
    return a / b


def test_tools_answer_until_the_model_calls_none():
    workflow = built_in("tool_use", tools=[f"{__name__}.divide"], max_turns=4)
    replies = [call("divide", a=1, b=0), call("divide", a=6, b=4), "one and a half"]
    outcome, model = play(workflow, {"prompt": "?"}, replies)
    assert outcome.items() >= {("reward", None), ("turns", 3), ("tool_calls", 2), ("tool_failures", 1)}
    assert seen(model)[2::2] == ["{'error': 'division by zero'}", "1.5"]
    assert "What to divide by." in model.turns[0].text
    assert not episode_of(turn.call for turn in model.turns).branches
    assert play(workflow, {"prompt": "?"}, replies[:1])[0].items() >= {("turns", 4), ("out_of_turns", 1)}
