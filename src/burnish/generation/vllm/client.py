"""The HTTP routes of `vllm serve`."""

import asyncio
import json
import os
import threading
import time
from concurrent.futures import Future
from functools import cache
from typing import Any

import aiohttp

_MAX_CONNECTIONS = 512  # half of the files that a process may usually have open
_RETRY_SECONDS = 0.5
_ADVICE = {
    401: "Set VLLM_API_KEY to the server's key.",
    404: "Start `vllm serve` with VLLM_SERVER_DEV_MODE=1 in its environment.",
}


class ServerError(RuntimeError):
    """The server answered with an error."""


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="vllm-client", daemon=True).start()
    return loop


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout = (url if "://" in url else f"http://{url}").rstrip("/"), timeout
        key = os.environ.get("VLLM_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)

    def get(self, path: str) -> Any:
        return self.submit("GET", path).result()

    def post(self, path: str, body: Any = None) -> Any:
        return self.submit("POST", path, body).result()

    def submit(self, method: str, path: str, body: Any = None, extra_seconds: float = 0) -> Future[Any]:
        """Cancelling the future hangs up, and the server then drops the request."""
        call = self._call(method, path, body, self.timeout + extra_seconds)
        return asyncio.run_coroutine_threadsafe(call, _background_loop())

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                self.get("/health")
                return
            except ConnectionError as error:
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"No vLLM server came up at {self.url} in {self.timeout:g} s. Start `vllm serve`, or set "
                        "`vllm_server_base_url` or `vllm_server_timeout`."
                    ) from error
            time.sleep(_RETRY_SECONDS)

    async def _call(self, method: str, path: str, body: Any, seconds: float) -> Any:
        url, timeout = self.url + path, aiohttp.ClientTimeout(total=seconds)
        try:
            async with (
                self._connections,
                aiohttp.request(method, url, json=body, headers=self._headers, timeout=timeout) as response,
            ):
                text = await response.text()
        except asyncio.TimeoutError as error:
            raise TimeoutError(
                f"vLLM did not answer {url} in {seconds:g} s. Raise `vllm_server_timeout`, or restart the server if "
                "an earlier run ended while it sent weights."
            ) from error
        except aiohttp.ClientError as error:
            raise ConnectionError(f"The connection to vLLM at {url} failed: {error}") from error
        if not response.ok:
            raise ServerError(f"vLLM answered {url} with {response.status}: {text} {_ADVICE.get(response.status, '')}")
        return json.loads(text) if text else None
