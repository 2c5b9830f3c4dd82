"""A stand-in for `vllm serve` on the loopback address, behind vLLM's real routes and schemas."""

import json
import queue
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, urlsplit

from tests.generation import vllm_source as source
from tests.generation.vllm_mocks import MAX_LENGTH, Engine, connect

MAX_STOP_STRINGS = 4  # vLLM's default, as the server does not have the trainer's environment


class Wire:
    """Stands for a NCCL group: a broadcast waits until it is received, or the group is aborted."""

    rank = 0

    def __init__(self):
        self.tensors, self.received, self.aborted = queue.Queue(), threading.Semaphore(0), False

    def send(self, iterator, post_iter_func, **_):
        for item in iterator:
            self.tensors.put(post_iter_func(item))
            assert self.aborted or self.received.acquire(timeout=10), "the broadcast hangs"

    def receive(self, info):
        for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
            tensor = self.tensors.get(timeout=10)
            assert (str(tensor.dtype), list(tensor.shape)) == (f"torch.{dtype}", shape)
            yield name, tensor
            self.received.release()

    def destroy(self):
        self.aborted = True
        self.received.release()


class Server(ThreadingHTTPServer):
    """`vllm serve`."""

    request_queue_size = 128

    def __init__(self, folder, logprobs_mode="raw_logprobs", **flags):
        import vllm

        super().__init__(("127.0.0.1", 0), Handler)
        self.engine, self.lock, self.paused = Engine(folder, logprobs_mode, **flags), threading.Lock(), False
        self.release, self.key, self.dev_mode, self.before = vllm.__version__, None, True, {}
        self.wire, self.last_update = None, None
        served = {"max_model_len": MAX_LENGTH, "dtype": "torch.float32", "quantization": None}
        served |= {"model": folder, "revision": flags.get("revision"), "hf_overrides": flags.get("hf_overrides", {})}
        served |= {"logprobs_mode": logprobs_mode, "multimodal_config": None}
        self.config = {"model_config": served, "reasoning_config": None}
        self.config["weight_transfer_config"] = {"backend": "nccl"}
        assert set(self.config) <= source.fields("config.vllm", "VllmConfig")
        assert set(self.config["model_config"]) <= source.fields("config.model", "ModelConfig")

    def open_wire(self, *_):
        self.wire = Wire()
        return self.wire

    def answer(self, path, query, body):
        from vllm.distributed.weight_transfer import nccl_engine

        engine = self.engine
        match path:
            case "/version":
                return {"version": self.release}
            case "/server_info":
                config = self.config if query == {"config_format": ["json"]} else str(self.config)
                return {"vllm_config": config, "vllm_env": {"VLLM_MAX_STOP_STRINGS": MAX_STOP_STRINGS}}
            case "/get_world_size":
                return {"world_size": 2}
            case "/is_sleeping":
                return {"is_sleeping": self.paused or bool(engine.asleep)}
            case "/weight_info":
                return {"weight_version": engine.version}
            case "/wake_up":
                engine.asleep, self.paused = set(), False
            case "/pause":
                self.paused = True
                if query.get("clear_cache") != ["false"]:
                    engine.cached_versions.clear()
            case "/resume":
                self.paused = False
            case "/init_weight_transfer_engine":
                assert nccl_engine.NCCLWeightTransferInitInfo(**body["init_info"]).world_size == 3
                self.last_update = None
            case "/start_weight_update":
                assert self.paused
                engine.start_update()
            case "/update_weights":
                info = nccl_engine.NCCLWeightTransferUpdateInfo(**body["update_info"])
                self.last_update = info if info.names else self.last_update
                engine.load(self.wire.receive(self.last_update))
            case "/finish_weight_update":
                engine.finish_update()
                engine.version = body.get("weight_version") or engine.version
            case "/v1/completions":
                return self.complete(body)
        return {}

    def complete(self, body):
        from vllm.entrypoints.openai.completion import protocol
        from vllm.outputs import WeightVersionSpan

        assert set(body) <= set(protocol.CompletionRequest.model_fields) and not self.paused
        request = protocol.CompletionRequest.model_validate(body)
        assert len(request.stop) <= MAX_STOP_STRINGS
        # As from a model's generation_config.json.
        self.params = params = request.to_sampling_params(request.max_tokens, {"top_p": 0.1, "presence_penalty": 1.5})
        with self.lock:
            output = self.engine.complete(request.prompt, params)
        logps = output.logprobs and [each.logprob for table in output.logprobs for each in table.values()]
        spans = [WeightVersionSpan(self.engine.version, 0, len(output.token_ids))]
        choice = protocol.CompletionResponseChoice(
            index=0,
            text="",
            logprobs=logps and protocol.CompletionLogProbs(token_logprobs=logps),
            finish_reason=output.finish_reason,
            stop_reason=output.stop_reason,
            token_ids=output.token_ids if request.return_token_ids else None,
            weight_versions=spans if request.return_weight_versions else None,
        )
        return {"choices": [choice.model_dump()]}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        url, server = urlsplit(self.path), self.server
        query, body = parse_qs(url.query), json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        route = source.routes().get((self.command, url.path))
        if route is None or not (server.dev_mode or url.path.startswith(("/v1", "/health", "/version"))):
            return 404, {"detail": "Not Found"}
        if server.key and url.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {server.key}":
            return 401, {"error": "Unauthorized"}
        assert set(query) <= route[0] and (url.path == "/v1/completions" or set(body) <= route[1])
        server.before.get(url.path, lambda: None)()
        return 200, server.answer(url.path, query, body)

    def do_GET(self):
        try:
            status, answer = self.respond()
        except Exception as error:
            status, answer = 500, {"error": repr(error)}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, logprobs_mode="raw_logprobs", **flags):
    """The trainer's side of the weight transfer is vLLM's own code, down to the calls to NCCL."""
    from vllm.distributed.weight_transfer import nccl_engine

    with (
        Server(folder, logprobs_mode, **flags) as server,
        mock.patch("vllm.utils.network_utils.get_ip", lambda: "127.0.0.1"),
        mock.patch.multiple(
            nccl_engine,
            open_trainer_endpoint=server.open_wire,
            packed_nccl_broadcast_producer=lambda group, **arguments: group.send(**arguments),
        ),
    ):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def call(server, model, sampling, extras=None, **options):
    return connect(model, sampling, extras, vllm_mode="server", vllm_server_port=server.server_port, **options)
