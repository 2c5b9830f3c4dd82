"""`burnish buffer`: look at a run's experience, and give the rewards that it awaits."""

import argparse
import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from burnish.cli.usage import SUMMARIES
from burnish.extras import require


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="burnish buffer", description=SUMMARIES["buffer"])
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    status = actions.add_parser("status", help="Count the groups and episodes in each state.")
    waiting = actions.add_parser("waiting", help="Print the oldest episodes that await a reward, as lines of JSON.")
    reward = actions.add_parser("reward", help="Give an episode its reward.")
    for each in (status, waiting, reward):
        each.add_argument("folder", metavar="DIR", type=Path, help="The run's `output_dir`.")
        each.add_argument("--buffer_url", help="The database, if it needs a password that PGPASSWORD does not give.")
    waiting.add_argument("--limit", type=int, default=20, help="How many to print. Default: 20.")
    reward.add_argument("episode", metavar="EPISODE", help="Its id.")
    reward.add_argument("reward", metavar="REWARD", type=float, help="A number, or nan for none.")
    reward.add_argument(
        "--group", default="", help="For a served episode: a label that those to compare it with share."
    )
    return parser


def run(command: str, arguments: Sequence[str]) -> None:
    given = _parser().parse_args(arguments)
    require("sqlalchemy", extra="cluster", feature="`burnish buffer`")
    from burnish.cluster.folder import RunFolder
    from burnish.experience.buffer import UnknownEpisode

    with closing(RunFolder(given.folder).open_buffer(given.buffer_url)) as buffer:
        if given.action == "status":
            print(json.dumps(buffer.status()))
        elif given.action == "waiting":
            for record in buffer.awaiting(given.limit):
                print(json.dumps({"id": record.id, "version": record.version, **record.info}))
        else:
            try:
                buffer.reward(given.episode, given.reward, given.group)
            except UnknownEpisode as error:
                raise ValueError(str(error)) from error
