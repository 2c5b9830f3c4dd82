"""Split a rendered conversation into the prompt that inference writes and the answer that should follow it."""

import re
from functools import lru_cache

from burnish.data.chat import Chat
from burnish.data.control_tokens import ANSWER_PLACEHOLDER, PLACEHOLDER
from burnish.data.coverage import MissingField, find_missing_field, require_fields
from burnish.data.formats import Message, common_prefix_length
from burnish.data.messages import get_reasoning, remove_reasoning
from burnish.data.template_profile import ReasoningTags

_MAX_MARKUP_LENGTH = 128  # characters
_UNCLOSED_TAG = re.compile(r"<[^<>\s]*\Z")


def render_prompt(chat: Chat, messages: list[Message], start: int = 0, is_sampled: bool = False) -> str:
    """The text after which the assistant writes. `start` and `is_sampled` are those of `find_missing_field`."""
    text = chat.render(messages, add_generation_prompt=True)
    require_fields(chat, messages, text, start=start, is_sampled=is_sampled)
    return text


def render_context(chat: Chat, prompt: list[Message], next_role: str, start: int = 0) -> str:
    """The text of `prompt`, before a message of `next_role`."""
    if not prompt:
        return ""
    if next_role == "assistant":
        return render_prompt(chat, prompt, start)
    text = chat.render(prompt)
    require_fields(chat, prompt, text, start=start, answer_start=len(prompt))
    return text


def render_scored_conversation(chat: Chat, messages: list[Message]) -> str:
    """The text that a reward model reads, which has all of the last message."""
    text = chat.render(messages)
    missing = find_missing_field(chat, messages, text, answer_start=len(messages) - 1)
    if missing and missing.is_reasoning:
        context = render_context(chat, messages[:-1], "assistant")
        *texts, missing = split_answer(chat, messages[:-1], messages[-1:], context)
        text = "".join(texts)
    if missing:
        raise missing.to_error()
    return text


def split_answer(
    chat: Chat, prompt: list[Message], answer: list[Message], context: str
) -> tuple[str, str, MissingField | None]:
    """Render `answer` as the continuation of `context`, which `render_context` has returned for `prompt`.

    Returns:
        The context, the answer's text, and any field of `answer` that the text lacks. The context changes only if it
        closes a reasoning block that the answer needs. An assistant's text ends with a stop token.
    """
    messages, tags, first = prompt + answer, chat.profile.reasoning_tags, answer[0]
    whole = chat.render(messages)
    missing = find_missing_field(chat, messages, whole, start=len(prompt), answer_start=len(prompt))
    if missing and tags and len(answer) == 1 and (reasoning := get_reasoning(first)):
        # The template never writes this reasoning, but its tags are known.
        context, text, missing = split_answer(chat, prompt, [remove_reasoning(first)], context)
        body = text[match.end() :] if (match := _compile_empty_block(tags).match(text)) else text
        return *_align_reasoning(chat, context, tags.opening + reasoning + tags.closing + body), missing

    if whole.startswith(context) and (prompt or first["role"] != "assistant"):
        text = whole[len(context) :]
        if tags and first["role"] == "assistant" and not _closes_reasoning(chat, tags, text):
            context, text = _align_reasoning(chat, context, text)
    else:
        context, text = _split_rewritten(chat, prompt, answer, context, whole)
    if answer[-1]["role"] == "assistant":
        text = text.removesuffix(chat.profile.forced_header)
        text += chat.profile.get_missing_ending(text, answer[-1])
    return context, text, missing


def _split_rewritten(
    chat: Chat, prompt: list[Message], answer: list[Message], context: str, whole: str
) -> tuple[str, str]:
    """For a template that writes `prompt` differently once it is answered."""
    role, tags = answer[0]["role"], chat.profile.reasoning_tags if answer[0]["role"] == "assistant" else None
    if tags and prompt and whole.startswith(bare_context := _remove_reasoning_markup(tags, context)):
        return _align_reasoning(chat, context, whole[len(bare_context) :])

    probe_answer = [{"role": role, "content": ANSWER_PLACEHOLDER}]
    if not prompt:
        header = chat.render(probe_answer).partition(ANSWER_PLACEHOLDER)[0]
        start = _get_boundary(chat, whole, common_prefix_length(header, whole))
        return whole[:start], whole[start:]

    # Only what follows the last message's content is compared, as any earlier text may have been rewritten.
    marked = [*prompt[:-1], prompt[-1] | {"content": PLACEHOLDER}]
    context_tail, answer_tail, probe_tail = (
        chat.render(marked + following, not following and role == "assistant").rpartition(PLACEHOLDER)[2]
        for following in ([], answer, probe_answer)
    )
    header = _remove_reasoning_markup(tags, context_tail) if tags else context_tail
    limits = header, probe_tail.partition(ANSWER_PLACEHOLDER)[0]
    header_length = min(common_prefix_length(limit, answer_tail) for limit in limits)
    text = answer_tail[_get_boundary(chat, answer_tail, header_length) :]
    return _align_reasoning(chat, context, text) if tags else (context, text)


def _get_boundary(chat: Chat, text: str, index: int) -> int:
    """`index`, or the start of the control token or tag that it is inside."""
    window_start = max(0, index - _MAX_MARKUP_LENGTH)
    tokens = chat.profile.control_token_pattern.finditer(text, window_start, index + _MAX_MARKUP_LENGTH)
    match = next((token for token in tokens if token.start() < index < token.end()), None)
    match = match or _UNCLOSED_TAG.search(text, window_start, index)
    return match.start() if match else index


@lru_cache
def _compile_empty_block(tags: ReasoningTags) -> re.Pattern[str]:
    return re.compile(rf"\s*(?:{re.escape(tags.opening.strip())}\s*)?{re.escape(tags.closing)}")


def _remove_reasoning_markup(tags: ReasoningTags, context: str) -> str:
    """`context` without the reasoning tags at its end."""
    for tag in (tags.closing, tags.opening.strip()):
        if context.rstrip().endswith(tag):
            context = context.rstrip().removesuffix(tag)
    return context


def _closes_reasoning(chat: Chat, tags: ReasoningTags, text: str) -> bool:
    """Whether the first turn in `text` has the closing tag."""
    index = text.find(tags.closing)
    return index >= 0 and not chat.profile.stop_pattern.search(text, 0, index)


def _align_reasoning(chat: Chat, context: str, text: str) -> tuple[str, str]:
    """Join `text` to a generation prompt that may open or close a reasoning block, so that there is one block."""
    tags = chat.profile.reasoning_tags
    assert tags
    opening, bare_context = tags.opening.strip(), _remove_reasoning_markup(tags, context)
    markup = context[len(bare_context) :]
    if not markup:
        return context, text
    if tags.closing in markup:  # the prompt disables reasoning
        if empty_block := _compile_empty_block(tags).match(text):
            rest = text[empty_block.end() :]
            return context, rest.removeprefix(markup.partition(tags.closing)[2])
        if not text.lstrip().startswith(opening):
            return context, text
        shared = re.match(rf"{re.escape(opening)}\s?", text) if markup.startswith(opening) else None
        return (bare_context + shared[0], text[shared.end() :]) if shared else (bare_context, text)
    if text.lstrip().startswith(opening):
        return context, text.lstrip().removeprefix(opening).removeprefix(markup.removeprefix(opening))
    return context, text if _closes_reasoning(chat, tags, text) else tags.closing + text
