"""Serve the pages behind the guard."""

import asyncio
import os
import re
import secrets
import socket
from contextlib import closing, suppress
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from nicegui import app, ui

from burnish.declare import check
from burnish.studio.fields import fields_of
from burnish.studio.guard import Guard, prefix_of
from burnish.studio.options import TOKEN_VARIABLE, StudioOptions
from burnish.studio.pages import add_pages
from burnish.studio.pages.frame import ICON
from burnish.studio.workspace import Workspace

_RAY_SECONDS, _FLUSH_SECONDS = 2.0, 0.5


def serve(options: StudioOptions) -> None:
    """Until Ctrl-C. Runs that it has launched go on."""
    token = os.environ.pop(TOKEN_VARIABLE, "").strip() or secrets.token_urlsafe(24)  # no job inherits it
    check(
        bool(re.fullmatch(r"[\w-]{16,}", token, re.ASCII)), f"{TOKEN_VARIABLE} must be 16 or more letters and digits."
    )
    is_v6 = ":" in options.host
    try:
        listener = socket.create_server(
            (options.host, options.port), family=socket.AF_INET6 if is_v6 else socket.AF_INET
        )
    except OSError as error:
        raise OSError(f"Cannot serve on {options.host}: {error.strerror}. Try another `--port`.") from None
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(options.host, f"[{options.host}]" if is_v6 else options.host)
    address = f"http://{host}:{listener.getsockname()[1]}/?token={token}"

    with listener, closing(Workspace(Path(options.runs_dir).expanduser())) as workspace:

        async def begin() -> None:
            print(f"The studio is at {address}", flush=True)
            with suppress(ValueError):  # the trainers are imported before the first form needs them
                await workspace.checker.call(fields_of, "sft", {})

        add_pages(workspace)
        app.on_startup(begin)
        app.timer(_RAY_SECONDS, workspace.ask_ray)
        app.timer(_FLUSH_SECONDS, lambda: asyncio.to_thread(workspace.reward_queue.flush_scores))
        app.on_shutdown(lambda: workspace.reward_queue.flush_scores(min_age=0))
        site = FastAPI(openapi_url=None, telemetry={"auto_configure": False})
        ui.run_with(
            site,
            mount_path=prefix_of(token),
            title="Burnish studio",
            favicon=ICON,
            tailwind=False,
            reconnect_timeout=30,
            gzip_middleware_factory=None,
            show_welcome_message=False,
        )
        guarded = Guard(site, token, [options.host, *options.allowed_hosts])
        # An access log would hold the token.
        config = uvicorn.Config(guarded, log_level="warning", access_log=False, timeout_graceful_shutdown=2)
        uvicorn.Server(config).run([listener])
