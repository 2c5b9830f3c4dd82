"""Have a model draft a pipeline. A draft is checked and shown, and never run."""

import json
import re
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from burnish.curate.asking import Ask, Speaker
from burnish.curate.destination import check_new, drafting
from burnish.curate.items import Item
from burnish.curate.layouts import text_of
from burnish.curate.options import PRIVATE, STEP_OPTIONS, ModelOptions, PlanOptions, RatingOptions
from burnish.curate.pipeline import models_needed, read_steps, step_entry
from burnish.curate.reading import Source
from burnish.data.config_file import parse_config
from burnish.data.formats import Message
from burnish.data.settings import changed
from burnish.declare import check, help_of
from burnish.rewards import BUILT_IN

# With these, a draft could have code imported, or rows and keys sent elsewhere.
_FORBIDDEN = (*PRIVATE, "trust_remote_code")
_REWARDS = [name for name in BUILT_IN if not name.startswith("get_")]
_PURPOSES = {
    "clean": "drops empty, malformed and duplicate rows, and filters",
    "convert": "renames columns and changes the layout",
    "score": "adds difficulty (loss, pass_rate), quality and diversity",
    "select": "keeps the best rows by their scores",
    "synthesize": "has a model rewrite prompts, or write answers or pairs",
}
_EXAMPLES = {
    "Remove duplicates and keep only German rows under 2000 characters.": [
        {"clean": {"languages": ["de"], "max_chars": 2000}}
    ],
    "Turn question and answer into chats, then keep the 500 hardest.": [
        {"convert": {"to": "messages", "columns": {"prompt": "question", "completion": "answer"}}},
        {"score": {"metrics": ["loss"]}},
        {"select": {"count": 500, "weights": {"difficulty": 1}}},
    ],
}
_FENCED = re.compile(r"```[\w-]*\n(.*?)(?:```|\Z)", re.DOTALL)
_SAMPLE = 20  # rows


def _instructions() -> str:
    lines = ["You write data pipelines in YAML. Reply with `steps:` alone, and set only what the request asks for."]
    seldom = {each.name for each in fields(RatingOptions)} - {"num_generations", "reward_funcs", "rubric"}
    for name, options in STEP_OPTIONS.items():
        lines.append(f"\n{name} {_PURPOSES[name]}. Its options:")
        for each in (each for each in fields(options) if each.name not in seldom):
            choices = _REWARDS if each.name == "reward_funcs" else each.metadata.get("choices")
            meaning = "" if each.name == "reward_funcs" else f" {help_of(each)}"
            lines.append(f"- {each.name}:{meaning}" + (f" From: {', '.join(choices)}." if choices else ""))
    return "\n".join(lines)


def _as_yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False)  # it escapes all but printable ASCII, so a reader sees all of it


def _opening(request: str, options: PlanOptions) -> list[Message]:
    messages = [{"role": "system", "content": _instructions()}]
    for asked, steps in _EXAMPLES.items():
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": _as_yaml({"steps": steps})}]
    if options.input:
        items = (item for item in islice(Source(options.input), _SAMPLE) if isinstance(item, Item))
        request += (
            f"\n\nThe data's columns: {json.dumps(list(dict.fromkeys(name for item in items for name in item.row)))}"
        )
    return [*messages, {"role": "user", "content": request}]


def _checked_steps(draft: str, request: str, options: PlanOptions) -> list[Any]:
    """What is shown is made again from the options that passed, and is not the model's own text."""
    fenced = _FENCED.search(draft)
    entries = parse_config(fenced[1] if fenced else draft, "The draft")
    check(
        list(entries) == ["steps"] and isinstance(entries["steps"], list), "The draft must have only a list, `steps`."
    )
    steps = []
    for name, own in map(step_entry, entries["steps"]):
        for key in (key for key in _FORBIDDEN if key in own):
            raise ValueError(f"A drafted pipeline cannot set `{key}`.")
        named = own.get("reward_funcs") or []
        is_built_in = all(each in _REWARDS for each in (named if isinstance(named, list) else [named]))
        check(is_built_in, f"A drafted pipeline can name only these rewards: {', '.join(_REWARDS)}.")
        for key in own.keys() & {"model", "judge_model", "reward_model", "eval_sets", "after"}:
            values = own[key] if isinstance(own[key], list) else [own[key]]
            is_asked = all(isinstance(each, str) and (each in request or each == options.model) for each in values)
            check(is_asked, f"`{key}` can name only what the request does. Leave it out otherwise.")
        steps.append({name: own | _models_for(name, own, options)})
    return [{name: own} if (own := changed(built)) else name for name, built in read_steps(steps)]


def _models_for(step: str, given: dict[str, Any], options: ModelOptions) -> dict[str, Any]:
    """A step that needs a model and names no other gets the one that drafts."""
    own = {"model": options.model}
    if options.base_url:
        own = {} if step == "clean" else own | {"base_url": options.base_url, "api_key_env": options.api_key_env}
    roles = (role for role in models_needed(step, given) if given.get(role) in (None, options.model))
    return {role.removesuffix("model") + name: value for role in roles for name, value in own.items()}


def draft_pipeline(request: str, options: PlanOptions) -> str:
    check(bool(request.strip()), "Say what the pipeline should do.")
    paths = [Path(options.output).expanduser()] if options.output else []
    if paths:
        check_new(paths)
    messages, speaker = _opening(request, options), Speaker(options, "The model")
    with speaker.session(None):
        for attempt in range(options.attempts):
            (reply,) = speaker.answer([Ask(messages, options.seed + attempt)])
            check(not reply.failure, f"The model cannot take the request: {reply.failure}.")
            draft = text_of(reply.said)
            try:
                check(reply.is_whole, "The draft was cut short at `max_new_tokens`.")
                steps = _checked_steps(draft, request, options)
                break
            except ValueError as error:
                fault = f"{error!s:.500}"
                messages = [
                    *messages,
                    {"role": "assistant", "content": draft},
                    {"role": "user", "content": f"{fault} Try again."},
                ]
        else:
            last = f"Its last draft was: {draft!r:.1000}"
            raise ValueError(f"{options.model} wrote no valid pipeline in {options.attempts} attempts. {fault} {last}")
    text = f"# Drafted by {json.dumps(options.model)}. Its options are valid, but read it before you run it.\n"
    text += _as_yaml(({"input": options.input} if options.input else {}) | {"steps": steps})
    if paths:
        with drafting(paths) as (path,):
            path.write_text(text, encoding="utf-8")
    return text
