"""Serve copies of a simulator over gRPC."""

import hmac
import json
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import grpc

from burnish.declare import check
from burnish.experience.options import is_loopback
from burnish.skills.options import TOKEN_VARIABLE, ServerOptions
from burnish.skills.simulators import wire
from burnish.skills.simulators.plant import Blueprint, Plant

logger = logging.getLogger(__name__)

_LONGEST_ERROR = 1000  # characters, since it travels in a header
_SPARE_THREADS = 8  # to refuse with, when all others are busy


class Server:
    """It is serving once it is made. Each stream gets its own copy of the simulator, on its own thread."""

    def __init__(self, blueprint: Blueprint, options: ServerOptions) -> None:
        self._blueprint, self._token = blueprint, wire.credentials()
        safe = is_loopback(options.host) or bool(self._token)
        check(safe, f"To serve on {options.host!r}, set `{TOKEN_VARIABLE}` to a secret, here and for the agent.")
        with closing(blueprint()) as plant:  # so that a wrong name is an error here and now
            plant.describe()
        self._room, threads = threading.Semaphore(options.max_simulators), options.max_simulators + _SPARE_THREADS
        handler = grpc.stream_stream_rpc_method_handler(
            self._run, wire.Request.FromString, wire.Reply.SerializeToString
        )
        self._server = grpc.server(
            ThreadPoolExecutor(threads),
            [grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: handler})],
            maximum_concurrent_rpcs=threads,
            options=[
                ("grpc.max_receive_message_length", options.max_message_mb * 2**20),
                ("grpc.so_reuseport", 0),  # or a second server would silently share the port
                ("grpc.keepalive_time_ms", 60_000),  # frees the copies of a client whose machine is gone
            ],
        )
        host = f"[{options.host}]" if ":" in options.host else options.host
        try:
            if options.certificate and options.private_key:
                pair = Path(options.private_key).read_bytes(), Path(options.certificate).read_bytes()
                port = self._server.add_secure_port(f"{host}:{options.port}", grpc.ssl_server_credentials([pair]))
            else:
                port = self._server.add_insecure_port(f"{host}:{options.port}")
        except RuntimeError:
            causes = "The port may be in use" + ", or the certificate and key may not match" * bool(options.certificate)
            raise OSError(f"Cannot serve on {host}:{options.port}. {causes}.") from None
        self.address = f"{'grpcs' if options.certificate else 'grpc'}://{host}:{port}"
        self._server.start()

    def wait(self) -> None:
        self._server.wait_for_termination()

    def close(self) -> None:
        self._server.stop(None).wait()

    def _run(self, requests: Iterator[Any], context: Any) -> Iterator[Any]:
        given = dict(context.invocation_metadata()).get("authorization", "")
        if self._token and not hmac.compare_digest(given.encode(), self._token.encode()):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"`{TOKEN_VARIABLE}` must hold the server's token.")
        if not self._room.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "It runs `max_simulators` copies already.")
        try:
            with closing(self._blueprint()) as plant:
                for request in requests:
                    yield _answer(plant, request)
        except grpc.RpcError:  # the client has gone
            pass
        except Exception as error:
            logger.exception("A simulator has failed.")
            context.abort(grpc.StatusCode.ABORTED, f"{type(error).__name__}: {error}"[:_LONGEST_ERROR])
        finally:
            self._room.release()


def _answer(plant: Plant, request: Any) -> Any:
    call, reply = request.WhichOneof("call"), wire.Reply()
    check(call is not None, "The request is empty.")
    if call == "describe":
        reply.spaces = json.dumps(plant.describe())
        return reply
    if call == "reset":
        results = plant.reset(request.reset.seed, wire.unpack(request.reset.scenario))
    else:
        results = plant.step(wire.unpack(request.step))
    for name, value in zip(wire.RESULTS[call], results, strict=True):
        wire.pack(value, getattr(reply, name), strict=name != "info")
    return reply
