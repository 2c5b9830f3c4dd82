import asyncio
import json
import signal
import sqlite3
import threading

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from burnish.data.rows import DataError
from tests import tiny
from tests.online.runs import build, record_episodes, script
from tests.trainers.runs import logged

TOKENIZER = tiny.tokenizer()
ROWS = [{"prompt": tiny.turn("user", "what is two plus two")}]


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def play(tmp_path, turns, rows=ROWS, rewards=lambda prompts, **_: list(range(len(prompts))), options=None, **tools):
    """Each episode says `turns`, one after another."""
    settings = {"per_device_train_batch_size": 4, "max_steps": 1, "max_completion_length": 400} | (options or {})
    trainer = build("GRPO", tiny.save(tmp_path / "model"), tmp_path, rewards, rows, tools, **settings)
    script(
        trainer,
        lambda request: TOKENIZER.encode(
            turns[TOKENIZER.decode(request.prompt).count("<|start|>assistant") - 1] + "<|end|>"
        ),
    )
    batches = record_episodes(trainer)
    trainer.train()
    return trainer, [episode for batch in batches for episode in batch]


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


def results(episode):
    return [message["content"] for message in episode.completion if message["role"] == "tool"]


def test_an_episode_is_the_templates_conversation_and_only_sampled_tokens_train(tmp_path):
    turns = [call("add", a=2, b=2), call("add", a=4, b=1), "four"]
    trainer, (episode, *_) = play(
        tmp_path, turns, tools=[add], options={"loss_type": "cispo"}, rewards=lambda **_: [0, 0, 0, 1]
    )
    assert results(episode) == ["4", "5"] and episode.completion[-1]["content"] == "four"
    whole = TOKENIZER.apply_chat_template(episode.prompt + episode.completion, tools=[add], tokenize=False)
    assert TOKENIZER.decode(episode.ids) == whole.rstrip()
    assert TOKENIZER.decode(episode.sample().targets) == "".join(turn + "<|end|>" for turn in turns)
    assert logged(trainer, "tools/call_frequency") == [2] and logged(trainer, "tools/failure_frequency") == [0]
    assert logged(trainer, "completions/mean_length") == [len(episode.sample().targets)]


def test_a_tool_that_raises_hangs_or_is_unknown_becomes_an_observation(tmp_path):
    never = threading.Event()

    def hang():
        """Hangs."""
        never.wait()

    async def sleep():
        """Hangs."""
        await asyncio.sleep(1000)

    def leave():
        """Exits."""
        raise SystemExit(3)

    turns = [
        call("add", a=1, b="x"),
        call("hang"),
        call("sleep"),
        call("leave"),
        call("fly"),
        call("add", a=1, b=1),
        "no",
    ]
    options = {"tool_timeout": 0.5, "max_completion_length": 1000}
    trainer, episodes = play(tmp_path, turns, tools=[add, hang, sleep, leave], options=options)
    never.set()
    expected = ["unsupported operand", "hang gave no answer", "sleep gave no answer", "status 3", "not found", "2"]
    for episode in episodes:
        assert all(part in result for part, result in zip(expected, results(episode), strict=True))
    assert logged(trainer, "tools/failure_frequency") == pytest.approx([5 / 6])


def test_episodes_wait_for_their_tools_at_the_same_time(tmp_path):
    barrier = threading.Barrier(4, timeout=20)

    def meet():
        """Waits for the others."""
        return barrier.wait()

    _, episodes = play(tmp_path, [call("meet"), "yes"], tools=[meet])
    assert sorted(results(episode) for episode in episodes) == [["0"], ["1"], ["2"], ["3"]]


def test_a_tool_that_needs_the_main_thread_is_an_error(tmp_path):
    def alarmed():
        """Limits its own time."""
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with pytest.raises(ValueError, match="alarmed cannot use `signal`"):
        play(tmp_path, [call("alarmed"), "yes"], tools=[alarmed])


@pytest.mark.parametrize(
    ("options", "answered"), [({"max_tool_calling_iterations": 2}, 2), ({"max_completion_length": 80}, 1)]
)
def test_limits_end_an_endless_episode(options, answered, tmp_path):
    _, (episode, *_) = play(tmp_path, [call("add", a=1, b=1)] * 9, tools=[add], options=options)
    assert len(results(episode)) == answered
    assert episode.sampled[-1] and len(episode.completion_ids) <= options.get("max_completion_length", 400)


class Counter:
    made = 0

    def __init__(self):
        Counter.made += 1
        self._database = sqlite3.connect(":memory:")  # it refuses any other thread

    def reset(self, start=0, **_):
        self.count = start
        return f" Start at {start}."

    def increment(self, step: int):
        """Counts.

        Args:
            step: By how much.
        """
        (self.count,) = self._database.execute("select ? + ?", (self.count, step)).fetchone()
        return self.count

    def get_reward(self):
        return self.count


class Quiet:
    async def reset(self, **_):
        return None


def test_each_episode_has_an_environment_of_its_own_and_they_are_used_again(tmp_path):
    Counter.made, rows = 0, [ROWS[0] | {"start": 10}]
    turns, options = [call("increment", step=2)] * 2 + ["done"], {"max_steps": 2}
    trainer, episodes = play(
        tmp_path,
        turns,
        rows,
        lambda environments, **_: [-each.count for each in environments],
        options,
        environment_factory=Counter,
    )
    assert [(results(each), each.rewards) for each in episodes] == [(["12", "14"], [-14, 14])] * 8
    assert episodes[0].prompt[-1]["content"] == "what is two plus two Start at 10."
    assert Counter.made == 4 and logged(trainer, "rewards/Counter/mean") == [14, 14]


def test_a_row_chooses_its_environment(tmp_path):
    rows = [ROWS[0] | {"environment": name} for name in ("count", "quiet")]
    factories, options = {"count": Counter, "quiet": Quiet}, {"num_generations": 2, "shuffle_dataset": False}
    _, episodes = play(
        tmp_path, [call("increment", step=1), "done"], rows, None, options, environment_factory=factories
    )
    np.testing.assert_equal([each.rewards for each in episodes], [[1], [1], [np.nan], [np.nan]])
    assert ["increment" in TOKENIZER.decode(each.prompt_ids) for each in episodes] == [True, True, False, False]
    with pytest.raises(DataError, match="row 1: its `environment` is 'quiet'"):
        play(tmp_path, [], rows, None, options, environment_factory={"count": Counter})


def test_the_engine_scores_later_turns_as_training_does(tmp_path, monkeypatch):
    """A random model writes no calls, so each of its turns is read as one."""
    from burnish.data.replies import Replies

    model = tiny.save(tmp_path / "model")
    options = {
        "max_tool_calling_iterations": 2,
        "max_completion_length": 200,
        "generation_kwargs": {"eos_token_id": list(range(3, 90))},
    }
    trainer = build("GRPO", model, tmp_path, rows=ROWS * 2, trainer={"tools": [add]}, max_steps=1, **options)
    calls = [{"type": "function", "function": json.loads(call("add", a=1, b=2))}]
    monkeypatch.setattr(Replies, "parse", lambda *_: {"role": "assistant", "content": "", "tool_calls": calls})
    batches = record_episodes(trainer)
    trainer.train()
    plain = AutoModelForCausalLM.from_pretrained(model)
    for episode in batches[0]:
        assert results(episode) == ["3", "3"]
        np.testing.assert_allclose(episode.logps, tiny.plain_logps(plain, episode.sample()).detach(), atol=1e-4)
