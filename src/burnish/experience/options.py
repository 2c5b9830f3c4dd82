"""The gateway's options. This module imports nothing heavy, so that the command line can describe them at once."""

import ipaddress
import os
from dataclasses import dataclass, fields

from burnish.declare import check, option

TOKEN_VARIABLE = "BURNISH_API_KEY"


@dataclass
class GatewayOptions:
    host: str = option("127.0.0.1", f"Address to serve on. Any but loopback needs a token in `{TOKEN_VARIABLE}`.")
    port: int = option(8000, "Port to serve on. 0 picks a free one.")
    served_model_name: str = option("burnish", "The model's name in replies. A request may give any name.")
    max_request_bytes: int = option(4 * 2**20, "Largest body of a request.")
    max_request_messages: int = option(4096, "Most messages in a request.")
    max_request_tools: int = option(256, "Most tools in a request.")
    max_episode_calls: int = option(512, "Most replies that a served episode may have.")
    max_concurrent_requests: int = option(1024, "Most replies being generated at once. More get status 429.")
    max_episode_cache_mb: int = option(512, "Memory for open episodes. Past it, idle ones are read from the buffer.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def api_token() -> str:
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def check_gateway(options: GatewayOptions) -> None:
    """`serving` does this too, but by then a model has been loaded."""
    check(0 <= options.port < 2**16, "`port` must be from 0 to 65535.")
    for name in (each.name for each in fields(GatewayOptions) if each.name.startswith("max_")):
        check(getattr(options, name) >= 1, f"`{name}` must be at least 1.")
    check(
        is_loopback(options.host) or bool(api_token()),
        f"Other machines could reach {options.host!r}. Set {TOKEN_VARIABLE} to a secret that clients must send.",
    )
