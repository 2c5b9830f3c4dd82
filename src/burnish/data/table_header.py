"""Find the header and the delimiter of a CSV or TSV file, which may have title lines above its header."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from burnish.data.columns import get_known_columns
from burnish.data.rows import QUESTION_COLUMNS

MAX_TITLE_LINES = 19
SEPARATOR_DIRECTIVE = re.compile(r"sep=(.)\n?")  # Excel's

_DELIMITERS = ",;\t|"
_COMMON_COLUMNS = (*QUESTION_COLUMNS, "answer", "response", "solution", "id")
_MAX_SAMPLE_SIZE = 2**16  # characters of a line


class _Candidate(NamedTuple):
    """A record, which may span several lines, parsed as if it were the header."""

    line_index: int
    line_count: int
    delimiter: str
    cells: list[str]
    known_count: int  # cells that are known column names
    filled_count: int
    fit: float  # the share of the following records that have as many cells

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("# ") and not self.known_count

    def is_title_above(self, header: "_Candidate", follows_title: bool) -> bool:
        """Otherwise this record is the header, and `header` is a row that happens to contain column names."""
        if self.filled_count == 1 and self.cells[0] and len(self.cells) == len(header.cells):
            if len(self.cells) > 1:  # a spreadsheet pads a title with empty cells
                return header.filled_count > 1
            return bool(header.known_count) and follows_title and " " in self.cells[0]
        if not header.known_count or header.filled_count < 2 or header.fit == 0:
            return False
        is_mostly_known = 2 * header.known_count > header.filled_count
        if self.filled_count == 1:
            return header.fit > 0.5 or (is_mostly_known and follows_title)
        return is_mostly_known and (self.cells[0].endswith(":") or self.filled_count < header.filled_count)


def find_header(
    lines: Sequence[str], own_columns: Collection[str], delimiter: str | None, default_delimiter: str
) -> tuple[int, str]:
    """The header's index in `lines`, which are the first of the file, and the delimiter unless that is given."""
    lines = [line[:_MAX_SAMPLE_SIZE].replace("\0", "?") for line in lines]
    directive = SEPARATOR_DIRECTIVE.fullmatch(lines[0]) if lines else None
    delimiters = delimiter or (directive[1] if directive else default_delimiter + _DELIMITERS)
    known_columns = {*get_known_columns(own_columns), *_COMMON_COLUMNS}
    titles: list[_Candidate] = []
    for candidate in _parse_candidates(lines, int(bool(directive)), delimiters, known_columns):
        if candidate.is_comment:
            continue
        follows_title = len(titles) == 1 or not lines[candidate.line_index - 1].strip()
        has_valid_delimiter = default_delimiter != "\t" or candidate.delimiter == delimiters[0]  # TSV has only tabs
        if titles and has_valid_delimiter and all(title.is_title_above(candidate, follows_title) for title in titles):
            return candidate.line_index, candidate.delimiter
        titles.append(candidate)
        if candidate.known_count:
            break
    return (titles[0].line_index, titles[0].delimiter) if titles else (int(bool(directive)), delimiters[0])


def _parse_candidates(
    lines: Sequence[str], line_index: int, delimiters: str, known_columns: Collection[str]
) -> Iterator[_Candidate]:
    """Whole records, so that a line inside a quoted cell is never a candidate."""

    def parse_record(delimiter: str) -> _Candidate:
        reader = csv.reader(lines[line_index:], delimiter=delimiter, skipinitialspace=delimiter != " ")
        cells, line_count = [cell.strip() for cell in next(reader)], reader.line_num
        widths = [len(record) for record in reader if any(record)]
        fit = widths.count(len(cells)) / max(len(widths), 1)
        known_count = sum(cell.lower() in known_columns for cell in cells)
        return _Candidate(line_index, line_count, delimiter, cells, known_count, sum(map(bool, cells)), fit)

    def rank_record(record: _Candidate) -> tuple[float, ...]:
        return (
            record.known_count,
            len(record.cells) > 1,
            record.fit > 0.5 and len(record.cells) > 1,
            record.filled_count,
        )

    while line_index < min(len(lines), MAX_TITLE_LINES + 1):
        records = list(map(parse_record, delimiters))
        candidate = max(records, key=rank_record)
        if all(record.filled_count for record in records):
            yield candidate
        line_index += candidate.line_count
