"""`burnish sim`: serve a simulator over gRPC, and check one."""

import json
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.cli.flags import Flags
from burnish.cli.usage import SUMMARIES
from burnish.control.options import taken
from burnish.data.settings import build, converted
from burnish.declare import option
from burnish.extras import require
from burnish.skills.options import ServerOptions
from burnish.skills.simulators.plant import Blueprint
from burnish.terminal import printable


@dataclass
class ServeArguments:
    env_kwargs: dict[str, Any] | None = option(None, 'Its arguments, as in {"g": 9.81}.')
    wrappers: list[str] = option([], "Each as `module:function`.")


def _parser() -> Flags:
    parser = Flags("burnish sim", description=SUMMARIES["sim"])
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    serve = actions.add_parser("serve", help="Serve copies of an environment until Ctrl-C.")
    serve.add_argument("env", metavar="ENV", help="An id, or a factory as `module:function`.")
    serve.declare(ServeArguments, ServerOptions)
    check = actions.add_parser("check", help="Play random actions, and print the spaces and the time for a step.")
    check.add_argument("env", metavar="ENV", help="As for `serve`, or an address such as grpc://127.0.0.1:50051.")
    check.add_argument("--root_certificate", metavar="X", help="A PEM file for grpcs:// to trust.")
    actions.add_parser("proto", help="Print the protocol's .proto file.")
    return parser


def run(command: str, arguments: Sequence[str]) -> None:
    given = vars(_parser().parse_args(arguments))
    require("grpc", extra="skills", feature="`burnish sim`", package="grpcio")
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    actions: dict[str, Any] = {"serve": _serve, "check": _check, "proto": _print_protocol}
    actions[given.pop("action")](**given)


def _serve(env: str, **given: Any) -> None:
    from burnish.skills.simulators.server import Server

    options = build(ServerOptions, taken(ServerOptions, given))
    with closing(Server(Blueprint(env, **converted(given, ServeArguments)), options)) as server:
        print(printable(f"Serving {env} at {server.address}"), flush=True)
        server.wait()


def _check(env: str, root_certificate: str | None) -> None:
    from burnish.skills import Simulator, SimulatorError
    from burnish.skills.validation import try_out

    try:
        print(json.dumps(try_out(Simulator(env, start_timeout=5, root_certificate=root_certificate))))
    except SimulatorError as error:
        raise ValueError(str(error)) from error


def _print_protocol() -> None:
    from burnish.skills.simulators.wire import protocol

    print(protocol(), end="")
