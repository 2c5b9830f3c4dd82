"""How episodes and their rewards come into a SQL buffer. `Buffer` says what each function means."""

import hashlib
import json
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Column, Row, bindparam, select

from burnish.declare import check
from burnish.experience.buffer import AlreadyRewarded, BufferFull, Group, Record, UnknownEpisode
from burnish.experience.ledger import CHANGE_GROUP, NUMBER, RUN, Ledger, record_of
from burnish.experience.orders import Place, spread
from burnish.experience.tables import State, episodes, given_name, groups, pieces

_NAMES_PER_QUERY = 900  # below any SQLite's limit on variables

_ADD_GROUP, _ADD_EPISODE, _ADD_PIECE = groups.insert(), episodes.insert(), pieces.insert()
_CHANGE_EPISODE = episodes.update().where(episodes.c.number == NUMBER)
_DROP_PIECES = pieces.delete().where(pieces.c.episode == NUMBER)
_FIND_NAMES = {
    column.name: select(column).where(column.in_(bindparam("names", expanding=True)))
    for column in (groups.c.key, episodes.c.id)
}
_BRIEF = select(*(column for column in episodes.c if column.name != "info"))
_EPISODE = _BRIEF.where(episodes.c.id == bindparam("id"))
_MEMBERS = _BRIEF.where(episodes.c.group_number == NUMBER)
_UNGROUPED = _BRIEF.where(episodes.c.label == bindparam("label"))
_IN_TURN = (episodes.c.awaited_since, episodes.c.number)
_OVERDUE = _BRIEF.where(episodes.c.run == RUN, episodes.c.awaited_since <= bindparam("time")).order_by(*_IN_TURN)
_AWAITED = (
    select(episodes)
    .where(episodes.c.run == RUN, episodes.c.awaited_since.is_not(None))
    .order_by(*_IN_TURN)
    .limit(bindparam("limit"))
)
_PIECES = select(pieces.c.number, pieces.c.data).where(pieces.c.episode == NUMBER)
_PIECE = select(pieces.c.number).where(pieces.c.episode == NUMBER, pieces.c.digest == bindparam("digest"))
_GIVEN_PRIORITY = select(groups.c.given_priority).where(groups.c.number == NUMBER)
_NO_PLACE = dict.fromkeys((*Place._fields, "rank"))


def known(ledger: Ledger, keys: Collection[str]) -> set[str]:
    return _present(ledger, groups.c.key, keys)


def put(ledger: Ledger, given: Sequence[Group], capacity: int) -> None:
    passed = known(ledger, [group.key for group in given])
    new: dict[str, Group] = {}
    for group in given:
        if group.key not in passed:
            new.setdefault(group.key, group)
    ids = Counter(episode.id for group in new.values() for episode in group.episodes)
    if taken := _present(ledger, episodes.c.id, ids) | {name for name, times in ids.items() if times > 1}:
        raise ValueError(f"Two episodes have the id {min(taken)!r}.")
    count = sum(bool(group.episodes) for group in new.values())
    check(count <= capacity, f"{count:,} groups at once can never fit in a buffer whose capacity is {capacity:,}.")
    _check_room(ledger, count * ledger.rules.group_size, capacity)
    ledger.run.held += count * ledger.rules.group_size

    group_rows, episode_rows, piece_rows, now = [], [], [], time.time()
    for group in new.values():
        number, priority = ledger.next_number(), None if group.priority is None else float(group.priority)
        check(math.isfinite(priority or 0), f"The priority of group {group.key!r} is {priority}, but must be finite.")
        rewards = [None if each.reward is None else _stored_reward(each.reward) for each in group.episodes]
        if group.episodes and all(episode.reward is not None for episode in group.episodes):
            standing = _arrive(ledger, rewards, priority)
        else:
            standing = {**_NO_PLACE, "state": (State.WAITING if group.episodes else State.GIVEN_UP).value}
        names = {"number": number, "run": ledger.number, "key": ledger.name(group.key)}
        group_rows.append({**names, "version": int(group.version), "given_priority": priority, **standing})
        for episode, stored in zip(group.episodes, rewards, strict=True):
            row = _episode_row(ledger, episode, now) | {"group_number": number, "reward": stored}
            episode_rows.append(row)
            piece_rows.append({"number": row["number"], "episode": row["number"], "data": episode.data})
    ledger.execute_each(_ADD_GROUP, group_rows)
    ledger.execute_each(_ADD_EPISODE, episode_rows)
    ledger.execute_each(_ADD_PIECE, piece_rows)


def append(ledger: Ledger, episode_id: str, data: bytes, version: int, info: Mapping[str, Any], capacity: int) -> None:
    episode, digest = _find(ledger, episode_id), hashlib.sha256(data).digest()[:16]
    if episode is not None and ledger.execute(_PIECE, this=episode.number, digest=digest).first():
        return
    _check_appendable(ledger, episode, capacity)
    row = _episode_row(ledger, Record(episode_id, data, version, None, info), time.time())
    if episode is None:
        ledger.run.held += 1
        ledger.execute_each(_ADD_EPISODE, [row])
    else:
        changes = {"version": min(episode.version, row["version"]), "info": row["info"]}
        ledger.execute_each(
            _CHANGE_EPISODE, [{"this": episode.number, "awaited_since": row["awaited_since"], **changes}]
        )
    owner = row["number"] if episode is None else episode.number
    ledger.execute_each(_ADD_PIECE, [{"number": row["number"], "episode": owner, "digest": digest, "data": data}])


def recall(ledger: Ledger, episode_id: str, capacity: int) -> bytes:
    episode = _find(ledger, episode_id)
    _check_appendable(ledger, episode, capacity)
    found = ledger.execute(_PIECES, this=episode.number).all() if episode else []
    return b"".join(piece.data for piece in sorted(found, key=lambda piece: piece.number))


def reward(ledger: Ledger, episode_id: str, value: float, label: str) -> None:
    stored, label, episode = _stored_reward(value), ledger.name(label), _find(ledger, episode_id)
    if episode is None:
        raise UnknownEpisode(f"There is no episode {episode_id!r}.")
    if episode.awaited_since is None:
        if episode.reward != stored:
            raise _closed(episode)
        return
    changes = {"this": episode.number, "reward": stored, "awaited_since": None}
    if episode.group_number is None:
        ledger.execute_each(_CHANGE_EPISODE, [{**changes, "label": label}])
        _form_group(ledger, label)
    else:
        ledger.execute_each(_CHANGE_EPISODE, [changes])
        _release(ledger, episode.group_number)


def awaiting(ledger: Ledger, limit: int) -> list[Record]:
    return [record_of(episode) for episode in ledger.execute(_AWAITED, limit=limit)]


def expire(ledger: Ledger, seconds: float) -> int:
    overdue = ledger.execute(_OVERDUE, time=time.time() - seconds).all()
    ledger.execute_each(_CHANGE_EPISODE, [{"this": each.number, "awaited_since": None} for each in overdue])
    dropped = [{"this": each.number} for each in overdue if each.group_number is None]
    ledger.execute_each(_DROP_PIECES, dropped)
    ledger.execute_each(_CHANGE_EPISODE, [{**each, "info": "{}"} for each in dropped])
    ledger.run.held -= len(dropped)
    for number in sorted({each.group_number for each in overdue} - {None}):
        _release(ledger, number)
    return len(overdue)


def _present(ledger: Ledger, column: Column[str], names: Iterable[str]) -> set[str]:
    stored = [ledger.name(name) for name in names]
    parts = (stored[start : start + _NAMES_PER_QUERY] for start in range(0, len(stored), _NAMES_PER_QUERY))
    return {given_name(name) for part in parts for (name,) in ledger.execute(_FIND_NAMES[column.name], names=part)}


def _find(ledger: Ledger, episode_id: str) -> Row[Any] | None:
    return ledger.execute(_EPISODE, id=ledger.name(episode_id)).first()


def _stored_reward(value: float) -> float | None:
    check(not math.isinf(value), f"A reward must be finite, or NaN for none, but is {value}.")
    return None if math.isnan(value) else float(value)


def _episode_row(ledger: Ledger, episode: Record, now: float) -> dict[str, Any]:
    ledger.run.newest_version = max(ledger.run.newest_version, int(episode.version))
    return {
        "number": ledger.next_number(),
        "run": ledger.number,
        "id": ledger.name(episode.id),
        "version": int(episode.version),
        "awaited_since": now if episode.reward is None else None,
        "info": json.dumps(dict(episode.info)),
    }


def _check_room(ledger: Ledger, episode_count: int, capacity: int) -> None:
    if episode_count and ledger.run.held + episode_count > capacity * ledger.rules.group_size:
        raise BufferFull(f"The buffer is full: its capacity is {capacity:,} groups that are unread or await rewards.")


def _check_appendable(ledger: Ledger, episode: Row[Any] | None, capacity: int) -> None:
    if episode is None:
        _check_room(ledger, 1, capacity)
    elif episode.awaited_since is None or episode.group_number is not None:
        raise _closed(episode)


def _closed(episode: Row[Any]) -> AlreadyRewarded:
    if episode.awaited_since is not None:
        reason = "was played by a workflow"
    elif episode.reward is None:
        reason = "has expired, or was closed with no reward"
    else:
        reason = f"already has the reward {episode.reward}"
    return AlreadyRewarded(f"Episode {given_name(episode.id)!r} {reason}.")


def _arrive(ledger: Ledger, rewards: Iterable[float | None], priority: float | None) -> dict[str, Any]:
    """The columns of a group that can be read from now on."""
    place = Place(ledger.next_serial(), spread(rewards) if priority is None else priority, 0, ledger.run.clock)
    return place.columns(ledger.rules)


def _release(ledger: Ledger, number: int) -> None:
    members = ledger.execute(_MEMBERS, this=number).all()
    if all(member.awaited_since is None for member in members):
        priority = ledger.execute(_GIVEN_PRIORITY, this=number).scalar_one()
        standing = _arrive(ledger, (member.reward for member in members), priority)
        ledger.execute_each(CHANGE_GROUP, [{"this": number, **standing}])


def _form_group(ledger: Ledger, label: str) -> None:
    members = ledger.execute(_UNGROUPED, label=label).all()
    if len(members) == ledger.rules.group_size:
        number, version = ledger.next_number(), min(member.version for member in members)
        standing = _arrive(ledger, (member.reward for member in members), None)
        ledger.execute_each(_ADD_GROUP, [{"number": number, "run": ledger.number, "version": version, **standing}])
        changes = {"group_number": number, "label": None}
        ledger.execute_each(_CHANGE_EPISODE, [{"this": member.number, **changes} for member in members])
