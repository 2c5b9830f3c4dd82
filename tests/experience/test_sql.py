"""Sharing a database, and outliving failures."""

import sqlite3
import subprocess
import sys
import threading
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from burnish.experience.buffer import READ_ORDERS, Rules, UnknownRun
from burnish.experience.queue import QueueBuffer
from burnish.experience.sql import SQLBuffer
from tests.experience.groups import counts, group, keys


@pytest.fixture
def run():
    return uuid.uuid4().hex


def driver_of(buffer):
    return buffer._database._connection.connection.driver_connection


def test_runs_share_nothing(url, run, closes):
    one, other = (closes(SQLBuffer(url, run + name, Rules(2, keeps_used=False))) for name in "12")
    one.put([group("a", version=9)])
    assert other.known(["a"]) == set() and other.newest_version() == -1
    other.put([group("a", [2, None])])
    one.take(0, 1)
    one.commit(1)
    assert one.expire(0) == 0
    other.reward("a/1", 3)
    assert other.take(0, 1) == [group("a", [2, 3])]


def test_rules_are_stored_and_the_readers_count(url, run, closes):
    with pytest.raises((UnknownRun, FileNotFoundError)):
        SQLBuffer(url, run, None)
    explorer = closes(SQLBuffer(url, run, Rules(2, capacity=9)))
    assert closes(SQLBuffer(url, run, None)).rules == Rules(2, capacity=9)
    with pytest.raises(ValueError, match="has groups of 2, and cannot change to 3"):
        SQLBuffer(url, run, Rules(3))
    explorer.put([group("a"), group("b")])
    trainer = closes(SQLBuffer(url, run, Rules(2, "newest")))
    assert keys(trainer.take(0, 1)) == "b"
    closes(SQLBuffer(url, run, Rules(2, "priority"))).put([group("c", priority=0)])
    assert keys(trainer.take(1, 2)) == "ca"


def test_a_file_that_is_missing_foreign_or_newer_is_left_alone(tmp_path):
    path = tmp_path / "new?#%20" / "buffer.db"
    with pytest.raises(FileNotFoundError):
        SQLBuffer(path, "run", None)
    assert not path.parent.exists()
    SQLBuffer(path, "run", Rules(2)).close()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE burnish_schema SET version = 2")
    with pytest.raises(ValueError, match=r"schema version 2, but this Burnish reads version 1\. Upgrade"):
        SQLBuffer(path, "run", Rules(2))
    path.write_text("notes " * 99)
    with pytest.raises(OSError, match="not a database"):
        SQLBuffer(path, "run", Rules(2))
    assert path.read_text() == "notes " * 99


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_several_can_create_it_together(kind, urls, tmp_path, closes):
    url = tmp_path / "buffer.db"
    if kind == "postgres":
        driver_of(helper := closes(SQLBuffer(urls(kind), "helper", Rules(2)))).execute("CREATE SCHEMA fresh")
        driver_of(helper).commit()
        url = urls(kind) + "&options=-csearch_path%3Dfresh"
    together = threading.Barrier(6)

    def start(index):
        together.wait()
        with closing(SQLBuffer(url, f"run {index % 2}", Rules(2))) as buffer:
            buffer.put([group(str(index)), group("shared")])

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(start, range(6)))
    assert [counts(closes(SQLBuffer(url, f"run {index}", None))) for index in range(2)] == [{"unread": 4}] * 2


def test_a_bad_address_or_login_fails_at_once_and_shows_no_password(postgres, tmp_path):
    for url, error, message in [
        (postgres.url.replace(postgres.password, "swordfish"), ConnectionError, "authentication failed"),
        (f"postgresql://u@/db?host={tmp_path}&password=swordfish", ConnectionError, "Could not reach"),
        (f"postgresql://u:x@swordfish@/db?host={tmp_path}", ValueError, "%40"),
        ("postgresql://u:swordfish", ValueError, "URL is"),
        ("mysql://u:swordfish@/db", ValueError, "URL is"),
    ]:
        with pytest.raises(error, match=message) as caught:
            SQLBuffer(url, "run", Rules(2), patience=3600)
        assert "swordfish" not in "".join(traceback.format_exception(caught.value))


def test_a_locked_file_is_waited_for(tmp_path, closes):
    buffer = closes(SQLBuffer(tmp_path / "buffer.db", "run", Rules(2), patience=0.05))
    closes(sqlite3.connect(tmp_path / "buffer.db")).execute("BEGIN IMMEDIATE")
    assert counts(buffer) == {}
    with pytest.raises(ConnectionError, match=r"for 0\.05 seconds: database is locked"):
        buffer.put([group("a")])


def test_a_commit_whose_answer_is_lost_counts_once(postgres, run, closes, monkeypatch):
    import psycopg

    buffer, commits = closes(SQLBuffer(postgres.url, run, Rules(2, capacity=2, max_uses=2))), []

    def commit_and_hang_up(connection):
        connection.commit()
        commits.append(None)
        if len(commits) % 2:
            connection.driver_connection.close()
            raise psycopg.OperationalError("the connection is lost")

    monkeypatch.setattr(buffer._database._engine.dialect, "do_commit", commit_and_hang_up)
    buffer.put([group("a")])
    for name in "xy":
        buffer.append(name, b"1", 0, {})
        buffer.reward(name, 1)
    for step in range(2):
        assert [[each.data for each in taken.episodes] for taken in buffer.take(step, 2)] == [
            [b"a/0", b"a/1"],
            [b"1"] * 2,
        ]
    buffer.rewind(1)
    assert counts(buffer) == {"read": 2} and len(commits) == 18


_WRITER = """
import itertools, sys
from burnish.experience.buffer import Rules
from burnish.experience.sql import SQLBuffer
from tests.experience.groups import group

url, run, name = sys.argv[1:]
buffer = SQLBuffer(url, run, Rules(2))
for index in itertools.count():
    buffer.put([group(f"{name}{index}", [0.0, None])])
    buffer.reward(f"{name}{index}/1", index)
    print(index, flush=True)
"""


def test_what_a_killed_process_was_told_is_kept(url, run, closes):
    command, root = [sys.executable, "-c", _WRITER, url, run], Path(__file__).parents[2]
    writers = {name: subprocess.Popen([*command, name], stdout=subprocess.PIPE, cwd=root) for name in "ab"}
    told = {}

    def listen(name):
        with writers[name] as writer:
            lines = [writer.stdout.readline() for _ in range(30)]
            writer.kill()
            told.update({f"{name}{int(line)}": int(line) for line in lines + writer.stdout.readlines()})

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(listen, writers))
    buffer = closes(SQLBuffer(url, run, None))
    kept = {each.key: each for each in buffer.take(0, counts(buffer)["unread"])}
    assert all(kept[key] == group(key, [0.0, index]) for key, index in told.items())
    assert 60 <= len(told) <= len(kept) + len(buffer.awaiting(9)) <= len(told) + 2


def test_traffic_outlives_a_killed_server(postgres, run, closes):
    explorer, gateway, trainer = (closes(SQLBuffer(postgres.url, run, Rules(2))) for _ in range(3))
    impatient = closes(SQLBuffer(postgres.url, run, None, patience=0.05))
    under_way, restarted = threading.Event(), threading.Event()

    def explore(index):
        explorer.put([group(f"g{index}", [index, None])])
        explorer.reward(f"g{index}/1", index)

    def serve(index):
        for name in (f"s{index}/0", f"s{index}/1"):
            for piece in (name[:-1], name[-1]):
                gateway.append(name, piece.encode(), 0, {})
            gateway.reward(name, index)

    def repeat(work):
        for index in range(30):
            if index == 29:
                restarted.wait()
            work(index)

    def train():
        for step in range(30):
            while (batch := trainer.take(step, 2)) is None:
                time.sleep(0.01)
            trainer.commit(step + 1)
            if step == 3:
                under_way.set()
            yield from (episode for each in batch for episode in each.episodes)

    with ThreadPoolExecutor(3) as threads:
        jobs = [threads.submit(repeat, explore), threads.submit(repeat, serve), threads.submit(list, train())]
        assert under_way.wait(60)
        postgres.kill()
        try:
            with pytest.raises(ConnectionError, match=r"for 0\.05 seconds") as caught:
                impatient.status()
        finally:
            postgres.start()
            restarted.set()
        *_, learned = [job.result() for job in jobs]
    assert postgres.password not in str(caught.value)
    sent = [(f"{kind}{index}/{at}", index) for kind in "gs" for index in range(30) for at in range(2)]
    assert sorted((each.id, each.reward) for each in learned) == sorted(sent)
    assert all(each.data == each.id.encode() for each in learned) and counts(impatient) == {"consumed": 60}


@pytest.mark.parametrize("order", READ_ORDERS)
def test_no_call_does_more_work_in_a_fuller_buffer(order, closes):
    def instructions(rows):
        buffer, count = closes(QueueBuffer(Rules(2, order, max_uses=2))), []
        buffer.put([group(f"old {at}", [0, None if at % 4 == 0 else 1], version=1) for at in range(rows)])
        for at in range(rows // 10):
            buffer.append(f"open {at}", b"", 1, {})
            buffer.reward(f"open {at}", 0, label=str(at))
        for step in range(2):
            buffer.take(step, rows // 4)
        buffer.commit(2)
        driver_of(buffer).set_progress_handler(lambda: count.append(None), 1)
        buffer.put([group("a", [0, None], version=1), group("b")])
        buffer.known(map(str, range(99)))
        buffer.reward("a/1", 1)
        for name in "xy":
            buffer.append(name, b"", 1, {})
            buffer.recall(name)
            buffer.reward(name, 1)
        buffer.awaiting(3), buffer.expire(1000), buffer.backlog(1, 3), buffer.newest_version()
        buffer.take(2, 2, oldest_version=1), buffer.take(3, 2), buffer.commit(4)
        return len(count)

    assert instructions(600) < instructions(40) + 600  # passing over one of its kinds of row would take more


def test_the_queue_does_not_keep_what_was_learned(closes):
    buffer = closes(QueueBuffer(Rules(1)))
    for step in range(50):
        buffer.append(str(step), bytes(100_000), 0, {"prompt": "x" * 100_000})
        buffer.reward(str(step), 1)
        buffer.take(step, 1, oldest_version=step // 25)  # the second half is too old
        buffer.commit(step + 1)
    pages, size = (driver_of(buffer).execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size"))
    assert pages * size < 1_000_000
