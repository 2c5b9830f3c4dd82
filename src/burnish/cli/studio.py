"""`burnish studio`."""

import importlib
from collections.abc import Sequence

from burnish.cli.flags import Flags
from burnish.cli.usage import SUMMARIES
from burnish.data.settings import build
from burnish.extras import require


def run(command: str, arguments: Sequence[str]) -> None:
    # The studio is built on the other commands, so it lies above this package.
    declared = importlib.import_module("burnish.studio.options").StudioOptions
    parser = Flags("burnish studio", description=SUMMARIES["studio"])
    parser.declare(declared)
    options = build(declared, vars(parser.parse_args(arguments)))
    for module in ("nicegui", "psutil"):
        require(module, extra="studio", feature="`burnish studio`")
    importlib.import_module("burnish.studio.server").serve(options)
