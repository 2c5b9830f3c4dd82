"""A SQLite buffer as release 0.1 wrote it, with a group or an episode in each state. Most of its pages are zeros."""

import gzip
import math
from contextlib import closing
from pathlib import Path

import pytest

pytest.importorskip("sqlalchemy")

from burnish.experience.buffer import Group, Record, Rules
from burnish.experience.sql import SQLBuffer
from burnish.rollout.calls import decode_calls

RUN = "4bc03a397a237302/rl"
STATUS = dict.fromkeys(("unread", "waiting", "read", "consumed", "too_old", "given_up", "open", "ungrouped"), 1)


def unpacked(folder):
    packed = Path(__file__).with_name("buffer") / "buffer.sqlite.gz"
    (path := folder / "buffer.sqlite").write_bytes(gzip.decompress(packed.read_bytes()))
    return path


@pytest.fixture
def buffer(tmp_path):
    with closing(SQLBuffer(unpacked(tmp_path), RUN, rules=None)) as opened:
        yield opened


def test_it_holds_what_was_stored(buffer):
    assert (buffer.rules, buffer.status()) == (Rules(group_size=2), STATUS)
    (group,) = buffer.take(step=1, count=1)
    rewarded, unrewarded = group.episodes
    assert (group.key, rewarded.id, rewarded.reward) == ("task0000000001", "1a", 0.5)
    assert math.isnan(unrewarded.reward) and rewarded.info == {"metrics": {"turns": 2}}
    first, second = decode_calls(rewarded.data)
    assert (first.prompt.tolist(), first.completion.ids.tolist(), first.version) == ([5, 6], [7, 3], 0)
    assert (second.ids.tolist(), second.completion.stop, second.version) == ([5, 6, 7, 3, 8, 9], "length", 1)
    assert (first.completion.logps.tolist(), first.completion.entropies.tolist()) == ([-0.5] * 2, [0.25] * 2)
    assert [(each.id, each.info) for each in buffer.awaiting(9)][1:] == [("café/1", {"completion": "Olé"})]


def test_a_run_goes_on_from_it(buffer):
    buffer.rewind(1)
    buffer.reward("4b", 0.0)
    buffer.append("café/1", buffer.recall("café/1"), 1, {})  # a call that it has already
    buffer.reward("café/1", 3.0, "label")
    buffer.put([Group(f"task{at:010}", [Record(f"{at}{each}", b"", 1, 0.0) for each in "ab"]) for at in (5, 6)])
    groups = buffer.take(step=1, count=6)
    assert [group.episodes[0].id for group in groups] == ["1a", "2a", "3a", "4a", "café/1", "6a"]
    served, other = groups[4].episodes
    assert (served.reward, other.reward, served.data) == (3.0, 2.0, other.data)
