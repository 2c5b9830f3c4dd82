"""What every buffer must do."""

import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from burnish.experience.buffer import (
    MAX_NAME_LENGTH,
    READ_ORDERS,
    AlreadyRewarded,
    BufferFull,
    Group,
    Record,
    Rules,
    UnknownEpisode,
)
from burnish.experience.queue import QueueBuffer
from tests.experience.groups import counts, group, keys


def test_a_group_comes_back_as_it_was_put(new_buffer):
    buffer = new_buffer()
    given = [group("a", version=3, priority=2.5), Group("b", [Record("x", bytes(range(256)) * 99, 4, -1e308)])]
    buffer.put(given)
    assert buffer.take(0, 3) is None
    assert buffer.take(0, 2) == given == buffer.take(0, 2)
    assert buffer.newest_version() == 4
    with pytest.raises(ValueError, match="has read 2 groups"):
        buffer.take(0, 1)


@pytest.mark.parametrize("keeps_stale", [False, True])
def test_stale_groups_are_read_once_or_counted_as_too_old(keeps_stale, new_buffer):
    buffer = new_buffer(keeps_stale=keeps_stale, max_uses=9, keeps_used=False)
    buffer.put([group("a"), group("b"), group("w", [None, 0]), group("c", version=5)])
    assert buffer.backlog(5, 9)[:2] == (3 if keeps_stale else 1, 0)
    assert [keys(buffer.take(step, 1, 5)) for step in range(3)] == list("abc" if keeps_stale else "ccc")
    assert buffer.too_old_count == buffer.status()["too_old"] == (0 if keeps_stale else 2)
    buffer.commit(3)
    assert [buffer.count_dropped(step) for step in range(3)] == ([2, 1, 0] if keeps_stale else [0, 0, 0])


def test_a_key_counts_once_and_a_put_is_all_or_none(new_buffer):
    buffer = new_buffer()
    buffer.put([group("a"), group("a", [5, 5]), Group("gone", [])])
    buffer.put([group("a", [7, 7])])
    for bad, message in [
        (group("c", [0, math.inf]), "finite"),
        (group("c", priority=math.nan), "finite"),
        (Group("c", group("a").episodes), "Two episodes have the id 'a/0'"),
        (Group("c", group("b").episodes), "Two episodes have the id 'b/0'"),
        (group("c" * (MAX_NAME_LENGTH + 1)), "at most 256 characters"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.put([group("b"), bad])
    assert buffer.known(["b", "c", *map(str, range(2000)), "a", "gone"]) == {"a", "gone"}
    assert counts(buffer) == {"unread": 1, "given_up": 1}
    assert buffer.take(0, 1) == [group("a")]


def test_names_are_any_text(new_buffer):
    buffer = new_buffer(group_size=1)
    longest = "".join(map(chr, np.random.default_rng(0).integers(0x10000, 0x10FFFF, MAX_NAME_LENGTH)))
    names = ["", "\0", "\\x00", "'; DROP TABLE burnish_runs; --", "%s :a ?", "é", "É", "e\u0301", "\ud800", longest]
    buffer.put([Group(name, [Record(name, b"", 0, None, {name: name})]) for name in names])
    assert buffer.known(names) == set(names)
    assert [(each.id, each.info) for each in buffer.awaiting(99)] == [(name, {name: name}) for name in names]
    for index, name in enumerate(names):
        buffer.reward(name, np.float32(1))
        buffer.append(f"open {index}", b"", np.int64(0), {})
        buffer.reward(f"open {index}", 1, label=name)
    assert [each.key for each in buffer.take(0, 2 * len(names))[::2]] == names


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("fifo", ["ab", "ab", "cd", "cd", None]),
        ("newest", ["dc", "dc", "ba", "ba", None]),
        ("least_used", ["ab", "cd", "ab", "cd", None]),
        ("priority", ["bc", "bd", "cd", None]),  # 0, 5, 3, 2; then 0, 2.5, 1.5, 2; then c and d have 1.5 and 1
    ],
)
def test_orders(new_buffer, order, expected):
    buffer = new_buffer(order=order, max_uses=2)
    buffer.put([group("a", [1, 1]), group("b", [0, 10, math.nan]), group("c", priority=3), group("d", [4, 0])])
    assert [keys(buffer.take(step, 2)) for step in range(len(expected))] == expected


def test_random_reads_are_uniform_however_long_a_group_has_waited(closes):
    buffer = closes(QueueBuffer(Rules(1, "random")))
    pool, places = ["0", "1", "2"], Counter()
    buffer.put([group(key) for key in pool])
    for step in range(400):
        pool.append(f"new {step}")
        buffer.put([group(pool[-1])])
        place = pool.index(keys(buffer.take(step, 1)))
        places[place] += 1
        del pool[place]
    assert sum((places[place] - 100) ** 2 / 100 for place in range(4)) < 16.3  # chi-squared at p = 0.001


def test_random_reads_follow_the_seed(new_buffer):
    def reads(seed):
        buffer = new_buffer(order="random", seed=seed)
        buffer.put([group(key) for key in "abcdefgh"])
        return keys(buffer.take(0, 8))

    assert reads(1) == reads(1) != reads(2)


@pytest.mark.parametrize("order", READ_ORDERS)
def test_steps_that_are_undone_read_the_same_again(new_buffer, order):
    buffer = new_buffer(order=order, max_uses=3)
    buffer.put([group(key, [0, index % 3], version=index) for index, key in enumerate("abcdefgh")])
    first = [keys(buffer.take(step, 3, oldest_version=step - 1)) for step in range(4)]
    assert all(len(set(each)) == 3 for each in first)
    buffer.commit(1)
    buffer.rewind(1)
    assert buffer.backlog(0, 99).next_step == 1
    assert [keys(buffer.take(step, 3, oldest_version=step - 1)) for step in range(4)] == first


def test_experience_is_consumed_only_with_a_checkpoint(new_buffer):
    buffer = new_buffer()
    buffer.put([group("a", version=1), group("b", version=0), group("c", version=1), group("d", [None, 1], 1)])
    assert buffer.backlog(1, 99) == (2, 1, 0) and buffer.backlog(0, 1) == (1, 1, 0)
    assert [keys(buffer.take(step, 1, oldest_version=step)) for step in range(2)] == ["a", "c"]
    assert counts(buffer) == {"read": 2, "too_old": 1, "waiting": 1}
    buffer.commit(1)
    assert counts(buffer) == {"consumed": 1, "read": 1, "too_old": 1, "waiting": 1}
    buffer.rewind(1)
    assert counts(buffer) == {"consumed": 1, "unread": 2, "waiting": 1}
    assert buffer.take(1, 2) == [group("b", version=0), group("c", version=1)]


def test_dropped_data_does_not_come_back(new_buffer):
    buffer = new_buffer(keeps_used=False, max_uses=2)
    buffer.put([group("a")])
    buffer.take(0, 1)
    buffer.commit(1)
    assert buffer.take(1, 1) == [group("a")]
    buffer.commit(2)
    with pytest.raises(ValueError, match="dropped"):
        buffer.take(1, 1)
    buffer.rewind(0)
    buffer.put([group("a")])
    buffer.reward("a/1", 1.0)
    assert buffer.take(0, 1) is None and counts(buffer) == {"consumed": 1}


def test_a_group_arrives_with_its_last_reward(new_buffer):
    buffer = new_buffer()
    buffer.put([group("a", [None, None]), group("b")])
    assert buffer.awaiting(1) == [Record("a/0", b"", 0, None, {"of": "a"})]
    for _ in range(2):
        buffer.reward("a/0", math.nan)
    assert buffer.take(0, 2) is None
    for _ in range(2):
        buffer.reward("a/1", 0.5)
    with pytest.raises(AlreadyRewarded, match=r"already has the reward 0\.5"):
        buffer.reward("a/1", 0.6)
    with pytest.raises(UnknownEpisode):
        buffer.reward("a/2", 0.6)
    first, second = buffer.take(0, 2)
    assert first.key == "b" and math.isnan(second.episodes[0].reward) and second.episodes[1].reward == 0.5


def test_open_episodes_form_groups_by_label(new_buffer):
    buffer = new_buffer()
    assert buffer.recall("x") == b"" and buffer.newest_version() == -1
    for name, data, version in [("x", b"1", 5), ("y", b"2", 6), ("x", b"3", 7), ("x", b"1", 5), ("z", b"4", 6)]:
        buffer.append(name, data, version, {"last": data.decode()})
    assert buffer.recall("x") == b"13" and buffer.newest_version() == 7
    buffer.reward("z", 0, "p")
    buffer.reward("y", 1, "q")
    assert counts(buffer) == {"open": 1, "ungrouped": 2}
    buffer.reward("x", 2, "p")
    buffer.append("x", b"3", 7, {})  # a retry
    for refused in (lambda: buffer.append("x", b"5", 7, {}), lambda: buffer.recall("x")):
        with pytest.raises(AlreadyRewarded):
            refused()
    (formed,) = buffer.take(0, 1)
    assert formed.episodes == [Record("x", b"13", 5, 2, {"last": "3"}), Record("z", b"4", 6, 0, {"last": "4"})]


def test_expiry(new_buffer, monkeypatch):
    buffer, start = new_buffer(), time.time()
    buffer.put([group("a", [None, 1])])
    for name in ("idle", "busy"):
        buffer.append(name, b"1", 0, {})
    monkeypatch.setattr(time, "time", lambda: start + 1000)
    buffer.append("busy", b"2", 0, {})
    assert (buffer.expire(2000), buffer.expire(500), buffer.expire(500)) == (0, 2, 0)
    assert counts(buffer) == {"unread": 1, "open": 1}
    assert math.isnan(buffer.take(0, 1)[0].episodes[0].reward)
    # Its next call would refer to tokens that are gone.
    for late in (lambda: buffer.append("idle", b"2", 0, {}), lambda: buffer.reward("a/0", 1)):
        with pytest.raises(AlreadyRewarded, match="expired"):
            late()


def test_capacity(new_buffer):
    buffer = new_buffer(capacity=3)
    with pytest.raises(ValueError, match="can never fit"):
        buffer.put([group(key) for key in "abcd"])
    buffer.put([group("a"), group("b", [None, 1])])
    for name in "xy":
        buffer.append(name, b"1", 0, {})
    for more in (lambda: buffer.put([group("c")]), lambda: buffer.append("z", b"", 0, {}), lambda: buffer.recall("z")):
        with pytest.raises(BufferFull):
            more()
    buffer.put([group("a"), Group("gone", [])])
    buffer.append("x", b"2", 0, {})
    assert buffer.take(0, 1, oldest_version=1) is None  # which makes room all the same
    buffer.put([group("c")])


def test_threads_share_a_buffer(new_buffer):
    buffer = new_buffer()

    def play(index):
        buffer.append(str(index), b"1", 0, {})
        buffer.reward(str(index), index)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(play, range(20)))
    assert sorted(episode.reward for each in buffer.take(0, 10) for episode in each.episodes) == list(range(20))


def test_rules_are_checked():
    for bad in ({"order": "lifo"}, {"max_uses": 0}, {"capacity": 0}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            Rules(2, **bad)
