"""The step `convert`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from burnish.curate.content import standard
from burnish.curate.items import OPENING_ROWS, Bench, Item
from burnish.curate.layouts import Example, Said, text_of
from burnish.curate.options import ConvertOptions
from burnish.data.columns import ColumnPath
from burnish.data.formats import Row
from burnish.data.messages import get_reasoning, has_image_part
from burnish.data.rows import IMAGE_COLUMNS, DataError, as_messages, has_pair_columns, truth
from burnish.declare import check

_ADVICE = "Rename it with `columns`, or remove it with `remove_columns`"


def remade(item: Item, row: Row, bench: Bench) -> Item:
    """With other columns. The marks of model-made columns that are gone pass to the new ones."""
    for name in bench.features:
        if row.get(name) is not item.row.get(name):
            bench.features[name] = None
    marks = {name: model for name, model in item.model_made.items() if name in row or name not in item.row}
    if gone := [model for name, model in item.model_made.items() if name not in marks]:
        marks = {name: ", ".join(dict.fromkeys(gone)) for name in row if name not in item.row} | marks
    return replace(item, row=row, model_made=marks)


class Converting:
    def __init__(self, options: ConvertOptions) -> None:
        self._options = options
        self._chat: Any = None

    def __call__(self, items: Iterator[Item], bench: Bench) -> Iterator[Item]:
        options, opening = self._options, list(islice(items, OPENING_ROWS))
        if not opening:
            return
        names, nested_paths = self._resolve_columns(opening)
        moved = {names[old]: bench.features.pop(old) for old in names if old in bench.features}
        bench.features.update({new: feature for new, feature in moved.items() if new})
        bench.features.update(dict.fromkeys(nested_paths.keys() & bench.features.keys()))
        if options.model:
            from burnish.data.chat import Chat
            from burnish.models.loading import load_tokenizer

            self._chat = Chat(load_tokenizer(options.model))
        labelled_files = set[str]()
        for item in opening if options.to == "unpaired" else ():
            with suppress(DataError):  # raised again below
                _validate_label(_map_columns(item, names, nested_paths), labelled_files)
        for item in chain(opening, items):
            try:
                item = _map_columns(item, names, nested_paths)
                if options.to == "unpaired":
                    _validate_label(item, labelled_files)
                made = (
                    [remade(item, row, bench) for row in self._convert_row(item.row, bench)] if options.to else [item]
                )
            except DataError as error:
                bench.drop(item, "unconvertible", str(error))
            else:
                yield from made

    def _resolve_columns(self, items: Sequence[Item]) -> tuple[dict[str, str | None], dict[str, ColumnPath]]:
        """New names by old ones, where None removes a column, and the paths of nested values by new name."""
        options, columns = self._options, dict.fromkeys(name for item in items for name in item.row)
        names, nested_paths = dict[str, str | None](), dict[str, ColumnPath]()
        for new, old in [*((None, name) for name in options.remove_columns or ()), *(options.columns or {}).items()]:
            path = ColumnPath.resolve(old, columns)
            if path is None or (path.keys and new is None):
                raise ValueError(f"There is no column `{old}`. The columns are: {', '.join(columns)}.")
            if new is not None and path.keys:
                has_value = any(path.get_value(item.row.get(path.column)) is not None for item in items)
                check(has_value, f"None of the first {len(items):,} rows has a value at `{old}`. Check its keys.")
                nested_paths[new] = path
            else:
                names[path.column] = new
        for new in options.columns or ():
            check(new in names or new not in columns, f"There is a column `{new}` already. Rename or remove it too.")
        return names, nested_paths

    def _convert_row(self, row: Row, bench: Bench) -> list[Row]:
        rejected, options = row.get("rejected"), self._options
        assert options.to is not None
        if isinstance(rejected, list) and rejected and all(isinstance(text, str) for text in rejected):
            rows = [new for text in rejected for new in self._convert_row(row | {"rejected": text}, bench)]
            return [new for index, new in enumerate(rows) if new not in rows[:index]]
        if options.to == "text" and isinstance(row.get("text"), str) and not {"prompt", "messages"} & row.keys():
            return [row]
        example = Example.of(row).as_chat() if options.chat else Example.of(row)
        _validate_unused_columns(example)
        if options.to == "prompt":
            _validate_solution(example, bench)
        if self._chat and example.is_chat:
            return [example.rest | {"text": self._render_text(example, standard(row))}]
        rows = example.rows(options.to)
        if options.to != "text":  # a `text` beside a prompt is an earlier rendering of it
            _validate_other_columns(example, rows)
        return rows

    def _render_text(self, example: Example, row: Row) -> str:
        """Raises unless training on the text equals training on the conversation."""
        from burnish.data.control_tokens import TOKEN_BREAK
        from burnish.data.turns import segment_conversation

        messages, chat = example.messages, self._chat.for_row(row)
        if any(row.get(name) for name in IMAGE_COLUMNS) or any(has_image_part(turn["content"]) for turn in messages):
            raise DataError("it has images, which `text` cannot hold")
        if any(message.get("weight") == 0 for message in messages):
            raise DataError("it has a message with `weight` 0, but all of `text` is trained on")
        passages = segment_conversation(chat, chat.adapt(messages), 0, False)
        if len(passages) > 1:
            raise DataError("the chat template drops earlier turns' reasoning, so one `text` cannot hold all turns")
        if TOKEN_BREAK in (text := "".join(piece.text for piece in passages[0])):
            raise DataError("a message spells a control token of the chat template, which `text` would make a real one")
        return text


def _get_file(item: Item) -> str:
    return item.source.rpartition(", ")[0]


def _validate_label(item: Item, labelled_files: set[str]) -> None:
    """An answer without a label is a good one, unless other rows of its file have labels."""
    if item.row.get("label") is not None:
        labelled_files.add(_get_file(item))
    elif ("label" in item.row or _get_file(item) in labelled_files) and not has_pair_columns(item.row):
        raise DataError("`label` is missing")


def _get_texts(value: Said | None) -> list[str]:
    return [text_of([message]) for message in as_messages(value or [], "user")]


def _validate_unused_columns(example: Example) -> None:
    """Datasets often repeat the prompt or the conversation in a second column, which then need not be kept."""
    for name, value in example.unused.items():
        used_text = "".join(text for part in example[:3] for text in _get_texts(part))
        if any(text.strip() not in used_text for text in _get_texts(value)):
            raise DataError(f"`{name}` is not part of its prompt or answer, and would be lost. {_ADVICE}")


def _validate_other_columns(example: Example, rows: Sequence[Row]) -> None:
    for name, value in example.rest.items():
        if value is not None and any(row[name] is not value and row[name] != value for row in rows):
            if name == "label" and example.rejected is None:
                truth(value, name)
            raise DataError(f"the new layout would replace its column `{name}`. {_ADVICE}")


def _validate_solution(example: Example, bench: Bench) -> None:
    """The `solution` of a prompt-only row is the text of the answer's last message."""
    if (
        isinstance(answer := example.answer, list)
        and example.label is not False
        and example.rest.get("solution") is None
    ):
        final_message = answer[-1]
        if (
            final_message.get("tool_calls")
            or final_message["role"] == "tool"
            or has_image_part(final_message["content"])
        ):
            raise DataError("its answer ends with a tool call, a tool result or an image, which `solution` cannot hold")
        if final_message.get("weight") == 0:
            raise DataError("its answer has `weight` 0, so it is not a `solution`")
        if len(answer) > 1 or get_reasoning(final_message):
            bench.notes["Rows whose `solution` has the final text without the reasoning or tool calls before it"] += 1


def _map_columns(item: Item, names: Mapping[str, str | None], nested_paths: Mapping[str, ColumnPath]) -> Item:
    if not (names or nested_paths):
        return item

    def rename_keys(mapping: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return [(new, value) for name, value in mapping.items() if (new := names.get(name, name)) is not None]

    nested_values = ((name, path.get_value(item.row.get(path.column))) for name, path in nested_paths.items())
    entries = rename_keys(item.row) + [(name, value) for name, value in nested_values if value is not None]
    if len(row := dict(entries)) < len(entries):
        raise DataError("it already has a column with one of the new names")
    marks = {name: model for name, path in nested_paths.items() if (model := item.model_made.get(path.column))}
    return replace(item, row=row, model_made=dict(rename_keys(item.model_made)) | marks)
