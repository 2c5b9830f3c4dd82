"""How a trainer's steps read a SQL buffer, and how their reads are kept or undone. `Buffer` says what each means."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, Row, bindparam, case, func, select

from burnish.declare import check
from burnish.experience.buffer import Backlog, Group, Record, Rules
from burnish.experience.ledger import CHANGE_GROUP, RUN, Ledger, encode_rules, record_of
from burnish.experience.orders import Place
from burnish.experience.tables import SERIAL_BITS, State, episodes, given_name, groups, pieces, reads

_STEP, _OLDEST, _LIMIT = (bindparam(name, type_=BigInteger()) for name in ("this_step", "oldest", "limit"))
_OF_RUN, _IN_STATE = groups.c.run == RUN, groups.c.state == bindparam("in_state")

_IN_LINE = select(groups).where(_OF_RUN, groups.c.rank.is_not(None))
_FIRST_IN_LINE = _IN_LINE.order_by(groups.c.rank, groups.c.arrival).limit(_LIMIT)
_RETIRE = (
    groups.update()
    .where(_OF_RUN, _IN_STATE, groups.c.version < _OLDEST)
    .values(state=State.TOO_OLD.value, rank=None, too_old_at=_STEP)
)
_COUNT = select(func.count()).select_from(
    select(groups.c.version).where(_OF_RUN, _IN_STATE, groups.c.version >= _OLDEST).limit(_LIMIT).subquery()
)

_ADD_READ = reads.insert()
_READ_IN_STEP = select(reads.c.group_number).where(reads.c.run == RUN, reads.c.step == _STEP)
_STEP_GROUPS = select(groups).join(reads, reads.c.group_number == groups.c.number)
_STEP_GROUPS = _STEP_GROUPS.where(reads.c.run == RUN, reads.c.step == _STEP).order_by(reads.c.position)
_STEP_EPISODES = select(episodes).where(episodes.c.group_number.in_(_READ_IN_STEP))
_STEP_PIECES = select(pieces.c.number, pieces.c.episode, pieces.c.data).where(
    pieces.c.episode.in_(_STEP_EPISODES.with_only_columns(episodes.c.number))
)

_FROM_STEP_ON = (reads.c.run == RUN, reads.c.step >= _STEP)
_READ_LATER = groups.c.number.in_(select(reads.c.group_number).where(*_FROM_STEP_ON))
_FINISHED = select(groups.c.number).where(
    _OF_RUN, _IN_STATE, func.coalesce(groups.c.too_old_at, -1) < _STEP, ~_READ_LATER
)
_OF_FINISHED = episodes.c.group_number.in_(_FINISHED)
_DROP_FINISHED = (
    pieces.delete().where(pieces.c.episode.in_(select(episodes.c.number).where(_OF_FINISHED))),
    episodes.update().where(_OF_FINISHED).values(info="{}"),
    groups.update().where(groups.c.number.in_(_FINISHED)).values(state=State.DROPPED.value),
)


def take(ledger: Ledger, step: int, count: int, oldest_version: int, rules: Rules) -> list[Group] | None:
    chosen = ledger.execute(_STEP_GROUPS, this_step=step).all()
    if chosen:
        check(len(chosen) == count, f"Step {step} has read {len(chosen)} groups, and cannot now read {count}.")
        check(all(group.state != State.DROPPED for group in chosen), f"What step {step} read has been dropped.")
        return _load(ledger, step, chosen)

    _adopt(ledger, rules)
    retire = {"this_step": step, "oldest": oldest_version}
    if not rules.keeps_stale:
        ledger.too_old_count = ledger.execute(_RETIRE, in_state=State.UNREAD.value, **retire).rowcount
        ledger.run.held -= rules.group_size * ledger.too_old_count
    ledger.execute(_RETIRE, in_state=State.USED.value, **retire)
    chosen = ledger.execute(_FIRST_IN_LINE, limit=count).all()
    if len(chosen) < count:
        return None

    clock = chosen[-1].rank if rules.order == "random" else ledger.run.clock
    ledger.run.clock = max(ledger.run.clock, clock)
    ledger.run.next_step = max(ledger.run.next_step, step + 1)
    ledger.run.held -= rules.group_size * sum(group.state == State.UNREAD for group in chosen)
    ledger.execute_each(CHANGE_GROUP, [_moved(group, rules, group.uses + 1, clock) for group in chosen])
    ledger.execute_each(
        _ADD_READ,
        [
            {"run": ledger.number, "step": step, "position": at, "group_number": group.number, "since": group.since}
            for at, group in enumerate(chosen)
        ],
    )
    return _load(ledger, step, chosen)


def backlog(ledger: Ledger, oldest_version: int, limit: int, rules: Rules) -> Backlog:
    # Stale groups that await rewards never count: if those never came, no new task could start.
    bounds = {State.UNREAD: 0 if rules.keeps_stale else oldest_version, State.WAITING: oldest_version}
    unread, waiting = (
        ledger.execute(_COUNT, in_state=state.value, oldest=oldest, limit=limit).scalar_one()
        for state, oldest in bounds.items()
    )
    return Backlog(unread, waiting, ledger.run.next_step)


def commit(ledger: Ledger, steps: int, keeps_used: bool) -> None:
    ledger.run.committed = max(ledger.run.committed, steps)
    for state in () if keeps_used else (State.SPENT, State.TOO_OLD):
        for statement in _DROP_FINISHED:
            ledger.execute(statement, in_state=state.value, this_step=steps)


def count_dropped(ledger: Ledger, steps: int) -> int:
    dropped = select(func.count()).select_from(groups).where(_READ_LATER, groups.c.state == State.DROPPED.value)
    return ledger.execute(dropped, this_step=steps).scalar_one()


def rewind(ledger: Ledger, steps: int) -> None:
    undone = defaultdict(list)
    for read in ledger.execute(select(reads).where(*_FROM_STEP_ON).order_by(reads.c.step), this_step=steps):
        undone[read.group_number].append(read.since)
    retired = select(groups).where(_OF_RUN, groups.c.state == State.TOO_OLD.value, groups.c.too_old_at >= _STEP)
    read_later = select(groups).where(_READ_LATER, groups.c.state != State.DROPPED.value)
    changes = []
    for group in ledger.execute(retired.union(read_later), this_step=steps).all():
        earlier = undone[group.number]
        change = _moved(group, ledger.rules, group.uses - len(earlier), earlier[0] if earlier else group.since)
        if group.too_old_at is not None and group.too_old_at < steps:
            change |= {"state": group.state, "rank": None, "too_old_at": group.too_old_at}
        changes.append({"too_old_at": None, **change})
    ledger.execute_each(CHANGE_GROUP, changes)
    ledger.execute(reads.delete().where(*_FROM_STEP_ON), this_step=steps)
    ledger.run.held += ledger.rules.group_size * sum(change["state"] == State.UNREAD for change in changes)
    ledger.run.committed, ledger.run.next_step = min(ledger.run.committed, steps), steps


def status(ledger: Ledger) -> dict[str, int]:
    named = {State.UNREAD: "unread", State.WAITING: "waiting", State.GIVEN_UP: "given_up"}
    kind = case(
        *((groups.c.state == state.value, name) for state, name in named.items()),
        (groups.c.uses == 0, "too_old"),
        (_READ_LATER, "read"),
        else_="consumed",
    )
    kinds = select(kind.label("kind")).where(_OF_RUN).subquery()
    counts = dict.fromkeys(("unread", "waiting", "read", "consumed", "too_old", "given_up"), 0)
    tally = select(kinds.c.kind, func.count()).group_by(kinds.c.kind)
    counts.update(tuple(row) for row in ledger.execute(tally, this_step=ledger.run.committed))
    loose = select(func.count()).where(episodes.c.run == RUN, episodes.c.group_number.is_(None))
    counts["open"] = ledger.execute(loose.where(episodes.c.awaited_since.is_not(None))).scalar_one()
    counts["ungrouped"] = ledger.execute(loose.where(episodes.c.label.is_not(None))).scalar_one()
    return counts


def _moved(group: Row[Any], rules: Rules, uses: int, since: float) -> dict[str, Any]:
    return {"this": group.number, **Place(group.arrival, group.priority, uses, since).columns(rules)}


def _adopt(ledger: Ledger, rules: Rules) -> None:
    """The reader's rules become the run's. Groups that are spent stay so."""
    old = ledger.rules
    if rules != old:
        ledger.run.rules = encode_rules(rules)
    if (rules.order, rules.max_uses, rules.seed) != (old.order, old.max_uses, old.seed):
        in_line = ledger.execute(_IN_LINE)
        ledger.execute_each(CHANGE_GROUP, [_moved(group, rules, group.uses, ledger.run.clock) for group in in_line])


def latest(ledger: Ledger, limit: int, offset: int) -> list[Record]:
    first = ledger.number << SERIAL_BITS  # a run's numbers are a range of the key
    own = select(episodes).where(episodes.c.number.between(first, first + 2**SERIAL_BITS - 1))
    rows = ledger.execute(own.order_by(episodes.c.number.desc()).limit(limit).offset(offset)).all()
    data: dict[int, list[bytes]] = defaultdict(list)
    theirs = select(pieces).where(pieces.c.episode.in_([row.number for row in rows]))
    for piece in ledger.execute(theirs.order_by(pieces.c.number)):
        data[piece.episode].append(piece.data)
    return [record_of(row, b"".join(data[row.number])) for row in rows]


def _load(ledger: Ledger, step: int, chosen: Sequence[Row[Any]]) -> list[Group]:
    # Sorted here, because a database would copy the data to sort it.
    data: dict[int, list[bytes]] = defaultdict(list)
    for _, episode, piece in sorted(map(tuple, ledger.execute(_STEP_PIECES, this_step=step).all())):
        data[episode].append(piece)
    members: dict[int, list[Record]] = defaultdict(list)
    for row in sorted(ledger.execute(_STEP_EPISODES, this_step=step).all(), key=lambda row: row.number):
        members[row.group_number].append(record_of(row, b"".join(data[row.number])))
    return [
        Group(
            f"served:{members[group.number][0].id}" if group.key is None else given_name(group.key),
            members[group.number],
            group.given_priority,
        )
        for group in chosen
    ]
