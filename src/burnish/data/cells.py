"""Values in the cells of a CSV file.

A curated row is written so that a spreadsheet takes its cells as text and Burnish reads them back exactly. Text that
would be a formula gets an apostrophe. Other values are JSON, and the row's provenance lists their columns.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from burnish.data.formats import Row
from burnish.data.literals import STRING
from burnish.data.rows import PROVENANCE, DataError

_JSON_COLUMNS_KEY = "json_cells"
_FORMULA = re.compile(r"'*\s*[=+\-@\t]")
_UNSAFE = re.compile(r"[\r\0]|^\Z")  # reading would change such text
# An item of a list, and the space before the next one if there is no comma.
_LIST_ITEM = re.compile(rf"({STRING}|[\w.+-]+|[]}}])(\s+(?=[^]\s,:}}]))?")
_MAX_LITERAL_SIZE, _MAX_LITERAL_ITEMS = 2**22, 2**18  # Python's parser takes hundreds of bytes for each item


def escape_formula(text: str) -> str:
    return "'" + text if _FORMULA.match(text) else text


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def encode_row(row: Row, to_json: Callable[[Any], str]) -> dict[str, str]:
    """Cells by column name. The caller applies `escape_formula` to the names in the header."""
    strings = {
        name: escape_formula(value) for name, value in row.items() if type(value) is str and not _UNSAFE.search(value)
    }
    others = {name: to_json(value) for name, value in row.items() if name not in strings and name != PROVENANCE}
    provenance = row[PROVENANCE] | ({_JSON_COLUMNS_KEY: list(others)} if others else {})
    return strings | others | {PROVENANCE: to_json(provenance)}


def decode_row(cells: Mapping[str, Any]) -> Row:
    name = PROVENANCE
    try:
        provenance = json.loads(cells[PROVENANCE])
        json_columns, row = set(provenance.pop(_JSON_COLUMNS_KEY, ())), dict[str, Any]()
        for heading, cell in cells.items():
            name = _unescape_formula(heading)
            row[name] = None if not cell else json.loads(cell) if name in json_columns else _unescape_formula(cell)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise DataError(f"`{name}` was written as JSON, but no longer reads as it did") from None
    return row | {PROVENANCE: provenance}


def parse_literal(cell: str) -> Any:
    """JSON, or Python's notation as pandas writes it, or numpy's as `datasets` does. Raises `ValueError` otherwise."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell.strip())
    if len(cell) <= _MAX_LITERAL_SIZE:
        # numpy writes no commas, and Python would join `'a' 'b'` into one string.
        source, item_count = _LIST_ITEM.subn(lambda item: item[1] + "," * bool(item[2]), cell.strip())
        if item_count <= _MAX_LITERAL_ITEMS:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # about invalid escapes
                    return json.loads(json.dumps(ast.literal_eval(source)))
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                raise ValueError("is not valid JSON") from None
    raise ValueError("is not valid JSON, and is too large to read in Python's notation")
