"""Random walks of calls, on a buffer and on a plain model of one that keeps no counters."""

import math
import random
import statistics
from dataclasses import dataclass, replace

import pytest

from burnish.experience.buffer import READ_ORDERS, AlreadyRewarded, BufferFull, Record, UnknownEpisode
from tests.experience.groups import group


@dataclass(eq=False)
class Held:
    key: str
    ids: list
    priority: float | None = None
    too_old_at: int | None = None
    dropped_uses: int | None = None


class Plain:
    def __init__(self, rules):
        self.rules, self.records, self.groups, self.arrived = rules, {}, [], []
        self.open, self.closed, self.reads = set(), {}, {}
        self.committed = self.next_step = 0

    def uses(self, held):
        return sum(held in batch for batch in self.reads.values()) if held.dropped_uses is None else held.dropped_uses

    def version(self, held):
        return min(self.records[name].version for name in held.ids)

    def readable(self):
        kept = [each for each in self.arrived if each.too_old_at is None and each.dropped_uses is None]
        return [each for each in kept if self.uses(each) < self.rules.max_uses]

    def kind(self, held):
        if held not in self.arrived:
            return "waiting" if held.ids else "given_up"
        if not self.uses(held):
            return "unread" if held in self.readable() else "too_old"
        is_recent = any(held in batch for step, batch in self.reads.items() if step >= self.committed)
        return "read" if is_recent else "consumed"

    def status(self):
        kinds = [self.kind(each) for each in self.groups]
        names = ("unread", "waiting", "read", "consumed", "too_old", "given_up")
        loose = {"open": len(self.open), "ungrouped": sum(map(len, self.closed.values()))}
        return {name: kinds.count(name) for name in names} | loose

    def backlog(self, oldest, limit):
        kinds = [self.kind(each) for each in self.groups if each.ids and self.version(each) >= oldest]
        return min(kinds.count("unread"), limit), min(kinds.count("waiting"), limit), self.next_step

    def make_room(self, groups):
        now = self.status()
        held = now["unread"] + now["waiting"] + (now["open"] + now["ungrouped"]) / self.rules.group_size
        if groups and held + groups > self.rules.capacity:
            raise BufferFull

    def arrive(self):
        whole = [each for each in self.groups if each.ids and None not in self.rewards(each)]
        self.arrived += [each for each in whole if each not in self.arrived]

    def rewards(self, held):
        return [self.records[name].reward for name in held.ids]

    def put(self, groups):
        new = [each for each in groups if each.key not in [held.key for held in self.groups]]
        self.make_room(sum(bool(each.episodes) for each in new))
        for each in new:
            self.records |= {record.id: record for record in each.episodes}
            self.groups.append(Held(each.key, [record.id for record in each.episodes], each.priority))
        self.arrive()

    def append(self, name, data, version, info):
        if name not in self.records:
            self.make_room(1 / self.rules.group_size)
            self.open.add(name)
        elif name not in self.open:
            raise AlreadyRewarded
        old = self.records.get(name, Record(name, b"", version, None))
        self.records[name] = Record(name, old.data + data, min(version, old.version), None, info)

    def reward(self, name, reward, label):
        if name not in self.records:
            raise UnknownEpisode
        if self.records[name].reward not in (None, reward):
            raise AlreadyRewarded
        self.records[name] = replace(self.records[name], reward=reward)
        if name in self.open:
            self.open.remove(name)
            self.closed.setdefault(label, []).append(name)
            if len(self.closed[label]) == self.rules.group_size:
                ids = sorted(self.closed.pop(label), key=list(self.records).index)
                self.groups.append(Held(f"served:{ids[0]}", ids))
        self.arrive()

    def expire(self, seconds):
        awaited = [name for name, record in self.records.items() if record.reward is None]
        self.records |= {name: replace(self.records[name], reward=math.nan) for name in awaited}
        self.open.clear()
        self.arrive()
        return len(awaited)

    def rank(self, held):
        given, uses = [each for each in self.rewards(held) if not math.isnan(each)], self.uses(held)
        priority = statistics.pstdev(given or [0]) if held.priority is None else held.priority
        lowered = priority / (1 + uses) if priority > 0 else priority - uses
        return {"newest": -self.arrived.index(held), "least_used": uses, "priority": -round(lowered, 9)}.get(
            self.rules.order, 0
        )

    def take(self, step, count, oldest, found):
        """In the random order, any choice of readable groups is right, so it follows what the buffer `found`."""
        if step not in self.reads:
            for held in self.readable():
                held.too_old_at = step if self.version(held) < oldest else None
            line = sorted(self.readable(), key=self.rank)
            if self.rules.order == "random" and found:
                line = [held for key in dict.fromkeys(each.key for each in found) for held in line if held.key == key]
            if len(line) < count:
                return None
            self.reads[step], self.next_step = line[:count], step + 1
        return [(held.key, [self.records[name] for name in held.ids]) for held in self.reads[step]]

    def commit(self, steps):
        self.committed = max(self.committed, steps)
        for held in [] if self.rules.keeps_used else self.arrived:
            is_needed = any(held in batch for step, batch in self.reads.items() if step >= steps)
            if not (held in self.readable() or is_needed or (held.too_old_at or 0) >= steps):
                held.dropped_uses = self.uses(held)

    def rewind(self, steps):
        self.reads = {step: batch for step, batch in self.reads.items() if step < steps}
        for held in self.groups:
            held.too_old_at = held.too_old_at if (held.too_old_at or 0) < steps else None
        self.committed, self.next_step = min(self.committed, steps), steps


def outcome(target, method, arguments):
    try:
        return getattr(target, method)(*arguments)
    except (BufferFull, AlreadyRewarded, UnknownEpisode) as error:
        return type(error)


@pytest.mark.parametrize("order", READ_ORDERS)
def test_a_buffer_behaves_as_its_plain_model(new_buffer, order, request):
    rng = random.Random(request.node.name)
    buffer = new_buffer(order=order, max_uses=rng.choice([1, 2, 3]), capacity=7, keeps_used=rng.random() < 0.5)
    plain, batches = Plain(buffer.rules), 0
    for turn in range(120):
        step, version = plain.next_step, plain.next_step + rng.randint(0, 3)
        rewards = [rng.choices([0.0, 1.0, 3.0, None], [3, 3, 3, 1], k=rng.choice([0, 2, 2, 2, 2, 2])) for _ in range(2)]
        groups = [group(f"g{turn - at}", rewards[at], version, rng.choice([None, 1.25, -1.0])) for at in range(2)]
        awaited = [name for name, record in plain.records.items() if record.reward is None]
        names = ["nobody", *list(plain.records)[-2:], *awaited * 3]
        calls = {
            "put": (5, [groups]),
            "append": (3, [rng.choice([f"e{turn}", *names[-1:]]), b"%d," % turn, version, {"turn": turn}]),
            "reward": (6, [rng.choice(names), rng.choice([0.0, 2.0]), rng.choice("pq")]),
            "take": (6, [rng.choice([step, step, step, max(plain.committed, step - 1)]), 2, step]),
            "commit": (1.5, [rng.randint(plain.committed, step)]),
            "rewind": (0.7, [max(0, step - rng.randint(0, 2))]),
            "expire": (0.3, [0]),
        }
        (method,) = rng.choices(list(calls), [weight for weight, _ in calls.values()])
        arguments = calls[method][1]
        found = outcome(buffer, method, arguments)
        if method == "take":
            expected, batches = plain.take(*arguments, found), batches + bool(found)
            assert repr(found and [(each.key, each.episodes) for each in found]) == repr(expected)  # NaN equals NaN
        else:
            assert found == outcome(plain, method, arguments)
        assert buffer.backlog(step, 3) == plain.backlog(step, 3)
        if turn % 5 == 4:
            assert buffer.status() == plain.status()
    assert batches >= 6
