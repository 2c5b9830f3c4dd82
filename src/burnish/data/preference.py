"""Encode preference pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.data.answers import render_context, split_answer
from burnish.data.chat import Chat, Passage, Piece
from burnish.data.formats import Message, Row, common_prefix_length, extract_prompt
from burnish.data.prepare import Draft, Encoded, Encoder
from burnish.data.rows import (
    DataError,
    as_messages,
    check_no_lost_prompt,
    check_same_kind,
    has_pair_columns,
    text_or_messages,
)
from burnish.data.tokens import Ids
from burnish.data.turns import validate_boundaries

_SIDES = ("chosen", "rejected")


@dataclass(kw_only=True)
class PreferenceEncoder(Encoder):
    """Gives `prompt_ids`, `chosen_ids` and `rejected_ids`, uncut: the collator applies `max_length`."""

    token_columns = ("prompt_ids", "chosen_ids", "rejected_ids")
    takes_images = True

    def check_columns(self, columns: Sequence[str]) -> None:
        if not (has_pair_columns(columns) or set(self.token_columns) <= set(columns)):
            raise DataError("preference data needs the columns `chosen` and `rejected`, and usually has `prompt`")

    def clean(self, row: Row, features: Any) -> Row:
        check_no_lost_prompt(row)
        return super().clean(row, features)

    def draft(self, row: Row) -> Draft:
        if "chosen" not in row and all(name in row for name in self.token_columns):
            return Draft([], row=row)
        row = self.standardise(row)
        return self._from_text(row)._replace(images=row.get("images") or ())

    def _from_text(self, row: Row) -> Draft:
        chosen, rejected = (text_or_messages(row, side) for side in _SIDES)
        prompt = text_or_messages(row, "prompt") if row.get("prompt", []) != [] else None
        check_same_kind(chosen, rejected)

        if isinstance(chosen, str) and isinstance(rejected, str) and not isinstance(prompt, list):
            if prompt is not None:
                return Draft([self.tokenize.plain(prompt, answer) for answer in (chosen, rejected)], plain=True)
            # No model will be prompted with this text, so the cut goes between tokens and not inside a word.
            passages = [self.tokenize.plain("", text) for text in (chosen, rejected)]
            return Draft([*passages, [Piece(extract_prompt(row)["prompt"], False)]], plain=True)

        answers = [as_messages(answer, "assistant") for answer in (chosen, rejected)]
        if prompt is None or (isinstance(prompt, str) and answers[0][0]["role"] != "assistant"):
            prompt, *answers = extract_prompt(dict(zip(_SIDES, answers, strict=True))).values()
        return Draft(self._answered(self.chat.for_row(row), as_messages(prompt, "user"), answers))

    @staticmethod
    def _answered(chat: Chat, prompt: list[Message], answers: list[list[Message]]) -> list[Passage]:
        conversations = [chat.adapt(prompt + answer) for answer in answers]
        contexts: dict[str, str] = {}
        passages = []
        for messages in conversations:
            history, answer = messages[: len(prompt)], messages[len(prompt) :]
            if not all(message.get("weight", 1) for message in answer):
                raise DataError("an answer has a message with `weight` 0, but answers are scored as a whole")
            if (role := answer[0]["role"]) not in contexts:
                contexts[role] = render_context(chat, history, role)
            context, text, missing = split_answer(chat, history, answer, contexts[role])
            if missing and missing.is_reasoning and missing.message_index < len(messages) - 1:
                raise DataError(
                    "the chat template drops the reasoning of an earlier turn of the answer, which would then be "
                    "scored in a context that it was not written in. Move the earlier turns into `prompt`"
                )
            if missing:
                raise missing.to_error()
            passages.append([Piece(context, False), Piece(text, True)])
            validate_boundaries(chat, passages[-1])
        return passages

    def finish(self, draft: Draft, ids: list[list[Ids]]) -> Encoded:
        parts = self._parts(draft, ids) if draft.passages else [draft.row[name] for name in self.token_columns]
        prompt, *answers = arrays = [np.array(part, dtype=np.int32) for part in parts]
        for answer in answers:
            self.check_ids(np.concatenate([prompt, answer])[self.kept])
        limit = self.max_length or np.inf
        cut = len(prompt) + max(map(len, answers)) > limit
        empty = self.truncation_mode == "keep_start" and len(prompt) >= limit
        images = self.images_column(draft, [np.concatenate([prompt, answer]) for answer in answers])
        return Encoded(dict(zip(self.token_columns, arrays, strict=True)) | images, cut, empty)

    def _parts(self, draft: Draft, ids: list[list[Ids]]) -> list[Ids]:
        wholes = [context + answer for context, answer in ids[:2]]
        prompts = [passage[0] for passage in ids[2:] or ids]  # a third passage is an implicit prompt
        cut = min(common_prefix_length(prompt, whole) for prompt in prompts for whole in wholes)
        if draft.plain:
            opened = [self.tokenize.opened(whole) for whole in wholes]
            cut, wholes = cut + len(opened[0]) - len(wholes[0]), opened
        return [wholes[0][:cut], wholes[0][cut:], wholes[1][cut:]]
