"""The studio's options. This module imports nothing heavy."""

from dataclasses import dataclass

from burnish.declare import check, option

TOKEN_VARIABLE = "BURNISH_STUDIO_TOKEN"


@dataclass
class StudioOptions:
    runs_dir: str = option("runs", "The folder whose runs are shown, and in which new ones are made.")
    host: str = option("127.0.0.1", "Address to serve on. Traffic is not encrypted, so prefer an SSH tunnel to others.")
    port: int = option(8765, "Port to serve on. 0 picks a free one.")
    allowed_hosts: list[str] = option([], "Names by which a browser may ask for this machine, besides localhost.")

    def __post_init__(self) -> None:
        check(0 <= self.port < 2**16, "`port` must be from 0 to 65535.")
