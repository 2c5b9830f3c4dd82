"""Cut a conversation into pieces that are trained and pieces that are not."""

from contextlib import suppress
from itertools import pairwise

from burnish.data.answers import render_context, split_answer
from burnish.data.chat import Chat, Passage, Piece
from burnish.data.control_tokens import PLACEHOLDER, SPAN_DELIMITER
from burnish.data.coverage import find_missing_field, require_fields
from burnish.data.errors import DataError
from burnish.data.formats import Message

_WINDOW_TURN_COUNT = 4
_MAX_TOKEN_LENGTH = 64  # characters


def segment_conversation(chat: Chat, messages: list[Message], start: int, assistant_only: bool) -> list[Passage]:
    """Render a conversation for training on `messages[start:]`.

    Each assistant turn is trained once, unless its `weight` is 0, and ends with a stop token.

    Args:
        chat: The template.
        messages: The adapted messages.
        start: The index of the first message to train on.
        assistant_only: Whether messages of other roles are left untrained.

    Returns:
        One passage, or several if a turn must follow a context that the template later rewrites.

    Raises:
        DataError: The template rejects the conversation, or does not render one of its fields.
    """
    passage = None
    if not _has_masked_turn(messages, start, assistant_only):
        passage = _follow_markers(chat, messages, start) if assistant_only else _render_once(chat, messages, start)
    passage = passage or _segment_in_windows(chat, messages, start, assistant_only)
    passages = [passage] if passage else _segment_turns(chat, messages, start, assistant_only)
    for passage in passages:
        validate_boundaries(chat, passage)
    return [passage for passage in passages if any(piece.trained for piece in passage)] or passages[:1]


def validate_boundaries(chat: Chat, passage: Passage) -> None:
    """Raises `DataError` if a piece ends inside a control token."""
    for left, right in pairwise(piece.text for piece in passage if piece.text):
        if left[-1].isspace():
            continue
        left = left[-_MAX_TOKEN_LENGTH:]
        for token in chat.profile.control_token_pattern.finditer(left + right[:_MAX_TOKEN_LENGTH]):
            if token.start() < len(left) < token.end():
                raise DataError(f"the chat template begins or ends a turn inside the token {token[0]!r}")


def _has_masked_turn(messages: list[Message], start: int, assistant_only: bool) -> bool:
    """Raises `DataError` for a `weight` that the loss mask contradicts."""
    weighted = [(index, message) for index, message in enumerate(messages[start:], start) if "weight" in message]
    for index, message in weighted:
        if message["role"] != "assistant" and bool(message["weight"]) == assistant_only:
            raise DataError(
                f"message {index} ({message['role']}) has `weight` {message['weight']}, but that role is selected by "
                f"`assistant_only_loss`, which is {assistant_only}"
            )
    return any(message["role"] == "assistant" and not message["weight"] for _, message in weighted)


def _get_turn_indices(messages: list[Message], start: int) -> list[int]:
    return [index for index in range(start, len(messages)) if messages[index]["role"] == "assistant"]


def _render_once(chat: Chat, messages: list[Message], start: int) -> Passage | None:
    """All of `messages[start:]` as one trained piece, unless an earlier turn would lose text or its stop token."""
    earlier_answers = (message for message in messages[start:-1] if "tool_calls" not in message)
    if not chat.profile.history_has_stop_token and any(message["role"] == "assistant" for message in earlier_answers):
        return None
    if start:
        context = render_context(chat, messages[:start], messages[start]["role"])
        context, text, missing = split_answer(chat, messages[:start], messages[start:], context)
    else:
        context, text = "", chat.render(messages)
        missing = find_missing_field(chat, messages, text, answer_start=0)
        if messages[-1]["role"] == "assistant":
            text = text.removesuffix(chat.profile.forced_header)
            text += chat.profile.get_missing_ending(text, messages[-1])
    return None if missing else [Piece(context, False), Piece(text, True)]


def _follow_markers(chat: Chat, messages: list[Message], start: int) -> Passage | None:
    """The spans that `{% generation %}` tags select, if every turn is then complete and follows its prompt."""
    profile, renderer = chat.profile, chat.renderer.span_renderer
    if renderer is None or not profile.prompt_is_prefix:
        return None
    if profile.prompt_disables_reasoning and any(chat.has_reasoning(message) for message in messages[start:]):
        return None  # the tags would take the reasoning for a part of the prompt
    texts = renderer.render(messages).removesuffix(profile.forced_header).split(SPAN_DELIMITER)
    whole = "".join(texts)
    context = render_context(chat, messages[:start], messages[start]["role"])
    is_complete = not find_missing_field(chat, messages, whole, start=start, answer_start=start)
    if not (is_complete and whole.startswith(context)) or len(texts) % 2 == 0:
        return None

    if messages[-1]["role"] == "assistant":
        texts[-1] += profile.get_missing_ending(whole, messages[-1])
    passage, stop_count, position = [Piece(context, False)], 0, 0
    for index, text in enumerate(texts):
        is_trained = index % 2 == 1
        if is_trained and not profile.ends_with_stop_token(text):
            # Some templates leave the stop token just outside the span.
            stop = profile.stop_pattern.match(texts[index + 1].lstrip())
            length = len(texts[index + 1]) - len(stop.string) + stop.end() if stop else 0
            text, texts[index + 1] = text + texts[index + 1][:length], texts[index + 1][length:]
        text, position = text[max(0, len(context) - position) :], position + len(text)
        stop_count += is_trained and profile.ends_with_stop_token(text)
        passage.append(Piece(text, is_trained))
    return passage if stop_count >= len(_get_turn_indices(messages, start)) else None


def _segment_in_windows(chat: Chat, messages: list[Message], start: int, assistant_only: bool) -> Passage | None:
    """The result of `_segment_turns` in linear time, if that is one passage.

    A few turns at a time are rendered after the conversation's opening. The joined text must equal the complete one.
    """
    turns = _get_turn_indices(messages, start)
    if len(turns) <= 2 * _WINDOW_TURN_COUNT:
        return None
    opening = messages[: _get_turn_indices(messages, 0)[0]]
    boundaries = turns[_WINDOW_TURN_COUNT - 1 : -1 : _WINDOW_TURN_COUNT]  # each is in two windows
    passage: Passage = []
    with suppress(DataError):  # `_segment_turns` will report it with the right index
        for first, last in zip([None, *boundaries], [*boundaries, len(messages) - 1], strict=True):
            window = messages[: last + 1] if first is None else opening + messages[first : last + 1]
            pieces, *others = _segment_turns(chat, window, start if first is None else len(opening), assistant_only)
            if others:
                return None
            passage = pieces if first is None else passage
            if first is not None:
                passage[-1:] = pieces[1:]
        index = len(messages) - 1 if messages[-1]["role"] == "assistant" or not assistant_only else turns[-1]
        if "".join(piece.text for piece in passage) == "".join(_render_turn(chat, messages, index, 0)):
            return passage
    return None


def _render_turn(chat: Chat, messages: list[Message], index: int, checked_count: int) -> tuple[str, str]:
    """The context and text of an assistant message. For another role, all the text up to it is context."""
    message = messages[index]
    if message["role"] != "assistant":
        text = chat.render(messages[: index + 1])
        require_fields(chat, messages[: index + 1], text, start=checked_count, answer_start=index + 1)
        return text, ""
    context = render_context(chat, messages[:index], "assistant", checked_count)
    context, text, missing = split_answer(chat, messages[:index], [message], context)
    if missing and message.get("weight", 1):
        raise missing.to_error()
    return context, text


def _segment_turns(chat: Chat, messages: list[Message], start: int, assistant_only: bool) -> list[Passage]:
    """Each assistant turn follows the context that inference gives it. Turns share a passage where they can."""
    indices = _get_turn_indices(messages, start)
    if not assistant_only and messages[-1]["role"] != "assistant":
        indices.append(len(messages) - 1)

    passages: list[Passage] = []
    previous_text, next_index = "", start  # of the first message that no passage has yet
    for index in indices:
        context, text = _render_turn(chat, messages, index, next_index if passages else 0)
        if passages and not context.startswith(previous_text):
            previous_text = _replace_final_eos(chat, passages[-1], previous_text, context)
        if passages and context.startswith(previous_text):
            passages[-1].append(Piece(context[len(previous_text) :], not assistant_only))
        elif assistant_only or (next_index == index and text):
            passages.append([Piece(context, False)])
        else:
            prompt = messages[:index] if text else messages
            offset = _find_message_start(chat, prompt, next_index, context, add_generation_prompt=bool(text))
            passages.append([Piece(context[:offset], False), Piece(context[offset:], True)])
            if next_index and chat.profile.renders_content_after_result:
                passages[-1][-1:] = _mask_repeated_content(context[offset:], messages[next_index - 1])
        if text:
            passages[-1].append(Piece(text, bool(messages[index].get("weight", 1))))
        previous_text, next_index = context + text, index + 1
    return passages


def _mask_repeated_content(text: str, previous_turn: Message) -> Passage:
    """`text` follows `previous_turn`, whose content Gemma 4 moves behind the results of its tool calls."""
    content = str(previous_turn["content"]).strip()
    if not (content and "tool_calls" in previous_turn):
        return [Piece(text, True)]
    return list(map(Piece, text.rpartition(content), (True, False, True)))


def _replace_final_eos(chat: Chat, passage: Passage, previous_text: str, context: str) -> str:
    """Some templates write EOS only after the last turn. Give `passage` the ending that `context` has instead."""
    eos_token = chat.renderer.tokenizer.eos_token or ""
    stem, text = previous_text.removesuffix(eos_token), passage[-1].text.removesuffix(eos_token)
    if not context.startswith(stem):
        return previous_text
    stop = chat.profile.stop_pattern.match(context, len(stem))
    ending = stop[0] if stop else ""
    if not chat.profile.ends_with_stop_token(text + ending):
        return previous_text
    passage[-1] = passage[-1]._replace(text=text + ending)
    return stem + ending


def _find_message_start(chat: Chat, messages: list[Message], index: int, text: str, add_generation_prompt: bool) -> int:
    """The offset in `text` at which `messages[index]` begins, which is after the end of the previous message."""
    if index == 0:
        return 0
    marked = [*messages[:index], messages[index] | {"content": PLACEHOLDER}, *messages[index + 1 :]]
    prefix, placeholder, _ = chat.render(marked, add_generation_prompt).rpartition(PLACEHOLDER)
    ends = list(chat.profile.turn_end_pattern.finditer(prefix))
    offset = ends[-1].end() if ends else len(prefix)
    if not (placeholder and text.startswith(prefix[:offset].rstrip())):
        raise DataError(f"the chat template rewrites earlier turns, and the start of message {index} cannot be found")
    return offset
