"""Scores in SQLite or PostgreSQL. The database may be that of a run's experience."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from burnish.curate.items import Item, Spool, batched
from burnish.curate.reading import Source
from burnish.data.text_files import get_format
from burnish.declare import check
from burnish.extras import require

_PATIENCE = 60.0  # seconds
_ROWS_AT_ONCE = 2000
# A change to their columns needs new names, which serve as the format's version.
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS burnish_rows (dataset TEXT NOT NULL, position BIGINT NOT NULL, source TEXT NOT NULL, "
    "steps TEXT NOT NULL, PRIMARY KEY (dataset, position))",
    "CREATE TABLE IF NOT EXISTS burnish_scores (dataset TEXT NOT NULL, position BIGINT NOT NULL, name TEXT NOT NULL, "
    "value DOUBLE PRECISION, model TEXT, PRIMARY KEY (dataset, position, name))",
)
_ADD_ROW = "INSERT INTO burnish_rows VALUES (:dataset, :position, :source, :steps)"
_ADD_SCORE = "INSERT INTO burnish_scores VALUES (:dataset, :position, :name, :value, :model)"


class ScoreStore:
    """`where` is a URL or the path of a SQLite file. It must be none of the files to `avoid`."""

    def __init__(self, where: str, creates: bool = True, avoid: Sequence[Path] = ()) -> None:
        self._text = require("sqlalchemy", extra="studio", feature="Scores in SQL").text
        require("tenacity", extra="studio", feature="Scores in SQL")
        from burnish.experience.database import Database

        path = None if "://" in where else Path(where).expanduser()
        is_data = path is not None and (bool(get_format(path)) or path.resolve() in map(Path.resolve, avoid))
        check(not is_data, "`store` is a database, so give it a file of its own, such as scores.sqlite.")
        self._database = Database(path or where, _PATIENCE, creates, "store")
        if creates:
            self._database.start(lambda connection: [connection.exec_driver_sql(each) for each in _SCHEMA])

    def replace(self, dataset: str, items: Iterable[Item]) -> None:
        """All that it holds of this dataset, in one transaction."""

        def write(connection: Any) -> None:
            for table in ("burnish_scores", "burnish_rows"):
                connection.execute(self._text(f"DELETE FROM {table} WHERE dataset = :dataset"), {"dataset": dataset})
            for batch in batched(enumerate(spool), _ROWS_AT_ONCE):
                rows, scores = [], []
                for position, item in batch:
                    key = {"dataset": dataset, "position": position}
                    rows.append(key | {"source": item.source, "steps": "\n".join(item.steps)})
                    for name, value in item.scores.items():
                        number = value if math.isfinite(value) else None
                        scores.append(key | {"name": name, "value": number, "model": item.model_made.get(name)})
                connection.execute(self._text(_ADD_ROW), rows)
                if scores:
                    connection.execute(self._text(_ADD_SCORE), scores)

        with Spool[Item](None) as spool:  # a transaction may be tried again
            for item in items:
                spool.append(Item({}, item.source, item.steps, item.scores, item.model_made))
            self._database.transact(write, writes=True)

    def query(self, sql: str) -> list[dict[str, Any]]:
        def read(connection: Any) -> list[dict[str, Any]]:
            is_sqlite = connection.dialect.name == "sqlite"
            connection.exec_driver_sql("PRAGMA query_only = ON" if is_sqlite else "SET TRANSACTION READ ONLY")
            result = connection.execution_options(no_parameters=True).exec_driver_sql(sql)
            rows = [dict(row) for row in result.mappings()] if result.returns_rows else []
            connection.get_transaction().rollback()
            return rows

        return self._database.transact(read, writes=False)

    def close(self) -> None:
        self._database.close()


def query(where: str | Path, sql: str) -> list[dict[str, Any]]:
    """Read from a store, or from the scores in a curated file as if that were one."""
    is_file = "://" not in str(where) and bool(get_format(Path(where)))
    with closing(ScoreStore("sqlite://" if is_file else str(where), creates=is_file)) as store:
        if is_file:
            store.replace(str(Path(where).resolve()), Source(where).whole())
        return store.query(sql)
