"""A simulator on a gRPC server."""

import json
import math
import queue
import re
import threading
from pathlib import Path
from typing import Any

import grpc

from burnish.declare import check
from burnish.skills.options import SimulatorOptions
from burnish.skills.simulators import wire
from burnish.skills.simulators.plant import ALONE, Interface
from burnish.skills.simulators.sessions import Lost, Session, SimulatorError

_ADDRESS = re.compile(r"(grpcs?)://((?:[\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5})/?")
_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED)


def split_address(address: Any) -> tuple[str, str]:
    if not (match := _ADDRESS.fullmatch(str(address))):
        raise ValueError(f"{address!r} is no address. Write `grpc://host:port`, or `grpcs://host:port` for TLS.")
    return match[1], match[2]


def _size(record: Any) -> int:
    """How many numbers the spaces in it hold."""
    if isinstance(record, dict):
        return abs(math.prod(map(int, record["shape"]))) if "dtype" in record else _size(list(record.values()))
    return sum(map(_size, record)) if isinstance(record, list) else 0


class Remote(Session):
    def __init__(self, address: str, options: SimulatorOptions) -> None:
        self._address, self._largest = address, options.max_message_mb * 2**20
        scheme, target = split_address(address)
        settings = [
            ("grpc.max_receive_message_length", self._largest),
            ("grpc.enable_http_proxy", 0),  # a proxy would see the token
            ("grpc.use_local_subchannel_pool", 1),  # or it would wait out the failures of earlier sessions
        ]
        metadata = [("authorization", token)] if (token := wire.credentials()) else []
        if scheme == "grpcs":
            roots = Path(options.root_certificate).read_bytes() if options.root_certificate else None
            self._channel = grpc.secure_channel(f"dns:///{target}", grpc.ssl_channel_credentials(roots), settings)
        else:
            self._channel = grpc.insecure_channel(f"dns:///{target}", settings)
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        run = self._channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}", wire.Request.SerializeToString)
        self._stream = run(iter(self._requests.get, None), metadata=metadata)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        """gRPC has a deadline only for a whole stream, so each reply is waited for through a queue."""
        try:
            for reply in self._stream:
                self._replies.put(reply)
            self._replies.put(None)
        except grpc.RpcError as error:
            self._replies.put(error)

    def send(self, method: str, *arguments: Any) -> None:
        self._method, request = method, wire.Request()
        if method == "describe":
            request.describe = True
        elif method == "reset":
            request.reset.seed = arguments[0]
            wire.pack(arguments[1], request.reset.scenario)
        else:
            wire.pack(arguments[0], request.step)
        self._requests.put(request)

    def receive(self, seconds: float) -> Any:
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            raise Lost(f"{self._address} did not answer in time.") from None
        if reply is None:
            raise Lost(f"{self._address} has ended the stream.")
        if isinstance(reply, grpc.RpcError):
            is_full = self._method == "describe" and reply.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            kind = Lost if is_full or reply.code() in _GONE else SimulatorError
            raise kind(f"{self._address} gave {reply.code().name}: {reply.details()}")
        try:
            return self._read(wire.Reply.FromString(reply))
        except Exception as error:
            raise SimulatorError(
                f"{self._address} does not follow the protocol in `{self._method}`: {error!r}"
            ) from error

    def _read(self, reply: Any) -> Any:
        if self._method == "describe":
            record = json.loads(reply.spaces)
            check(bool(record) and _size(record) <= self._largest, "Its spaces are empty, or exceed `max_message_mb`.")
            self._is_alone = ALONE in record
            return Interface.from_json(record).to_json()
        *results, info = (wire.unpack(getattr(reply, name)) for name in wire.RESULTS[self._method])
        check(all(each is not None for each in results), "A part of the reply is missing.")
        check(self._is_alone or all(isinstance(each, dict) for each in results), "Expected maps by agent.")
        return *results, dict(info or {})

    def close(self, gently: bool) -> None:
        self._requests.put(None)
        if gently:  # the server then has room again
            self._listener.join(1)
        self._channel.close()
