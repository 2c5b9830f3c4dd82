"""The step `clean`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from burnish.curate.content import (
    Content,
    content_in,
    deciding_columns,
    has_answer,
    is_bookkeeping,
    is_identifier,
    runs,
    standard,
    words,
)
from burnish.curate.duplicates import drop_duplicates, minhash
from burnish.curate.items import OPENING_ROWS, Bench, Item
from burnish.curate.options import CleanOptions, SourceOptions
from burnish.curate.overlap import Overlap
from burnish.curate.reading import Source
from burnish.data.formats import Message, Row
from burnish.data.messages import REASONING_FIELDS
from burnish.data.rows import QUESTION_COLUMNS, DataError, check_same_kind, text_or_messages
from burnish.declare import check
from burnish.extras import require

# A row is empty without one of these that most rows have.
_NEEDED = ("text", "messages", "conversations", "prompt", "completion", "chosen", "rejected", "instruction", "output")
# The same, unless it has other columns in their place.
_EXPECTED = (*QUESTION_COLUMNS, "answer", "response")
_REPEATED_RUN = 5  # words
_LANGUAGE_SAMPLE, _FEWEST_LETTERS, _LEAST_CHANCE = 1000, 20, 0.05

_Verdict = tuple[str, str] | None  # why a row is dropped


class Cleaning:
    def __init__(self, options: CleanOptions) -> None:
        self._options = options
        if options.duplicate_mode == "near":
            minhash()
        self._identifier = _identifier(options.languages) if options.languages else None
        self._eval_sets = [Source(each, SourceOptions(split=options.eval_split)) for each in options.eval_sets or ()]
        self._overlap: Overlap | None = None
        self._encoders: Any = None

    def __call__(self, items: Iterator[Item], bench: Bench) -> Iterator[Item]:
        options = self._options
        if self._eval_sets:
            self._overlap = Overlap((item for each in self._eval_sets for item in each.whole()), options.eval_overlap)
        if options.model:
            from burnish.curate.encoding import Encoders

            self._encoders = Encoders.named(options.model)
        rows = self._filtered(items, bench)
        yield from (item for item, _ in rows) if options.duplicates == "none" else drop_duplicates(rows, bench, options)

    def _filtered(self, items: Iterator[Item], bench: Bench) -> Iterator[tuple[Item, Row]]:
        opening, columns = list(islice(items, OPENING_ROWS)), self._options.columns
        seen = Counter(name for item in opening for name in item.row)
        for name in columns if columns and opening else ():
            check(name in seen, f"There is no column `{name}`. The columns are: {', '.join(seen)}.")
        filled = Counter(name for item in opening for name, value in item.row.items() if not _is_blank(value))
        usual = [name for name in filled if 2 * filled[name] > len(opening)]
        needed = [name for name in usual if name.lower() in (*_NEEDED, *_EXPECTED)]
        for item in chain(opening, items):
            try:
                row = standard(item.row)
                content = content_in(item.row, columns) if columns else content_in(row, deciding_columns(row))
                verdict = _lacking(item.row, row, needed, usual) or _unusable(row) or self._unwanted(item.row, content)
            except DataError as error:
                verdict = "malformed", str(error)
            if verdict:
                bench.drop(item, *verdict)
            else:
                yield item, row

    def _unwanted(self, row: Row, content: Content) -> _Verdict:
        options, length = self._options, sum(map(len, content.texts))
        if options.min_chars is not None and length < options.min_chars:
            return "too_short", f"{length:,} characters"
        if options.max_chars is not None and length > options.max_chars:
            return "too_long", f"{length:,} characters"
        if options.max_tokens is not None and (tokens := self._encoders.longest(row)) > options.max_tokens:
            return "too_long", f"{tokens:,} tokens"
        most = options.max_repetition
        if most is not None and (share := max(map(_repetition, content.own_texts), default=0)) > most:
            return "repetition", f"{share:.0%} of a text repeats"
        if self._identifier and (language := self._other_language(content)):
            return "language", f"it seems to be in `{language}`"
        if self._overlap and (source := self._overlap.source_of(content)):
            return "eval_overlap", f"with {source}"
        return None

    def _other_language(self, content: Content) -> str | None:
        text = "\n".join(text[:_LANGUAGE_SAMPLE] for text in content.own_texts[:4])
        letters = "".join(filter(str.isalpha, text))
        if len(letters.encode()) < _FEWEST_LETTERS:  # too few to tell
            return None
        chances = dict(self._identifier.rank(text))  # type: ignore[union-attr]
        wanted = sum(chances[language] for language in self._options.languages or ())
        return next(iter(chances)) if wanted < _LEAST_CHANCE * max(chances.values()) else None


def _identifier(languages: Sequence[str]) -> Any:
    langid = require("py3langid.langid", extra="studio", feature="`languages`", package="py3langid")
    identifier = langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
    for language in languages:
        known = identifier.labels
        check(language in known, f"There is no language `{language}`. Use any of: {' '.join(sorted(known))}.")
    return identifier


def _is_blank(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_blank, value))
    return (
        value is None or (isinstance(value, dict | str) and not value) or (isinstance(value, str) and value.isspace())
    )


def _says_nothing(message: Message) -> bool:
    return all(_is_blank(message.get(key)) for key in ("content", "tool_calls", *REASONING_FIELDS))


def _lacking(given: Row, row: Row, needed: Sequence[str], usual: Sequence[str]) -> _Verdict:
    """`row` is the standard form. One that is whole in another layout lacks nothing."""
    if has_answer(row) or "input_ids" in row or ("text" in row and "text" not in usual):
        return None
    for name in (name for name in needed if _is_blank(given.get(name))):
        if name in given:
            return "empty", f"`{name}` is empty"
        if name in _NEEDED or all(other in usual for other in given if not is_bookkeeping(other)):
            return "empty", f"`{name}` is missing"
    return None


def _unusable(row: Row) -> _Verdict:
    """It raises `DataError` for a standard row that is malformed."""
    is_pair, is_answered = "chosen" in row and "rejected" in row, has_answer(row)
    pictured = any(row.get(name) for name in ("image", "images"))
    for name in ("prompt", "messages", "completion", "chosen", "rejected", *["text"] * (not is_answered)):
        if name not in row or (name == "prompt" and (is_pair or pictured)):
            continue
        if _is_blank(row[name]):
            return "empty", f"`{name}` is empty"
        if isinstance(value := text_or_messages(row, name), list) and name != "text":
            turns = [message for message in value if message["role"] in ("user", "assistant")]
            if all(map(_says_nothing, value)) or any(map(_says_nothing, turns[pictured:])):
                return "empty", f"`{name}` has an empty message"
    if is_pair:
        check_same_kind(row["chosen"], row["rejected"])
    if is_pair and row["chosen"] == row["rejected"]:
        raise DataError("`chosen` and `rejected` are the same")
    if all(_is_blank(row[name]) for name in row if not is_identifier(name, row[name])):
        return "empty", "it holds nothing"
    return None


def _repetition(text: str) -> float:
    all_runs = runs(words(text), _REPEATED_RUN)
    return 1 - len(set(all_runs)) / len(all_runs) if all_runs else 0.0
