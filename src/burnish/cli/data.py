"""The `burnish data` commands that curate. They import torch and transformers only to run a model."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from burnish import curate
from burnish.cli.flags import Flags
from burnish.cli.usage import SUMMARIES
from burnish.curate.options import STEP_OPTIONS, CompareOptions, FileOptions, PlanOptions
from burnish.declare import check
from burnish.terminal import printable

_DATA = "A JSONL, JSON, CSV, TSV, text or Parquet file, a dataset's directory, or a Hub id."
_POSITIONALS: dict[str, dict[str, str]] = {
    "compare": {"first": _DATA, "second": "The other, or the later version."},
    "plan": {"request": "What the pipeline should do, in plain words."},
    "run": {"file": "A pipeline, in YAML."},
    "query": {
        "store": "A SQLite file, a database's URL, or a curated file.",
        "sql": "A query of burnish_rows and burnish_scores.",
    },
}
_OPTIONS: dict[str, list[type]] = {
    **{name: [FileOptions, options] for name, options in STEP_OPTIONS.items()},
    "compare": [CompareOptions],
    "plan": [PlanOptions],
    "run": [FileOptions],
    "query": [],
}


def _parser(action: str) -> Flags:
    parser = Flags(f"burnish data {action}", description=SUMMARIES[f"data {action}"])
    if action in STEP_OPTIONS:
        parser.add_argument("data", metavar="INPUT", nargs="+", help=f"{_DATA} Several are read one after another.")
    for name, text in _POSITIONALS.get(action, {}).items():
        parser.add_argument(name, metavar=name.upper(), help=text)
    if action == "run":
        parser.add_argument("--input", nargs="+", help="In place of the file's, as are the options below.")
    if action == "compare":
        parser.add_argument("--json", action="store_true", help="Print the comparison as JSON.")
    parser.declare(*_OPTIONS[action])
    return parser


def run(command: str, arguments: Sequence[str]) -> None:
    action = command.split()[-1]
    given = vars(_parser(action).parse_args(arguments))
    shown: Any
    if action == "query":
        shown = "\n".join(json.dumps(row, default=str) for row in curate.query(given["store"], given["sql"]))
    elif action == "run":
        pipeline = curate.Pipeline.from_file(given.pop("file"), **given)
        check(bool(pipeline.options.output), "Name the new file with `--output`, or with `output` in the pipeline.")
        shown = pipeline.run()
    else:
        check(action not in STEP_OPTIONS or bool(given.get("output")), "Name the new file with `--output`.")
        as_json = given.pop("json", False)
        shown = getattr(curate, action)(**given)
        shown = json.dumps(asdict(shown), indent=2) if as_json else shown
    print(printable(str(shown).rstrip("\n")))
