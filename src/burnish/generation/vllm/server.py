"""vLLM as a separate `vllm serve`. Each rank sends its own requests."""

import json
import shlex
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch import nn

from burnish.declare import check
from burnish.generation.protocol import Completion, Generator, Request
from burnish.generation.vllm.broadcast import Broadcaster
from burnish.generation.vllm.checkpoint import Checkpoint
from burnish.generation.vllm.client import Client
from burnish.generation.vllm.isolation import EngineStream
from burnish.generation.vllm.options import VLLMOptions
from burnish.generation.vllm.sampling import Translator
from burnish.generation.vllm.weights import checkpoint_tensors
from burnish.models.loading import transformer_of

_STEP_SECONDS = 0.02
_SECONDS_PER_TOKEN = 1.0  # slower than any working server
_REPLACED = "The vLLM server no longer has this run's weights. It was restarted, or another run is using it."


class ServerGenerator(Generator):
    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        accelerator: Accelerator,
        options: VLLMOptions,
        extras: Mapping[str, Any],
        trust_remote_code: bool,
    ) -> None:
        from vllm import envs

        self._accelerator = accelerator
        url = options.vllm_server_base_url or f"{options.vllm_server_host}:{options.vllm_server_port}"
        self._client = Client(url, options.vllm_server_timeout)
        info = _fetch_server_info(self._client)
        _validate_server_config(info["vllm_config"], extras)
        served = info["vllm_config"]["model_config"]
        _validate_served_model(served, transformer_of(model), trust_remote_code)
        self.max_length = served["max_model_len"]
        # Requests are validated here too, under this process's limit.
        max_stop_strings = min(info["vllm_env"]["VLLM_MAX_STOP_STRINGS"], envs.VLLM_MAX_STOP_STRINGS)
        self.translator = Translator(extras, served["logprobs_mode"], self.max_length, tokenizer, max_stop_strings)
        self._stream = EngineStream(accelerator.device)

        dtype = getattr(torch, served["dtype"].removeprefix("torch."))
        weights = partial(checkpoint_tensors, model, accelerator.device, dtype)
        self._broadcaster = Broadcaster(self._client, weights, accelerator.process_index, options.vllm_group_port)
        self._version: str | None = None  # of the weights last sent, which each answer must name
        self._pending: dict[Future[Any], Request] = {}
        self._open = False

    @contextmanager
    def session(self) -> Iterator[None]:
        self._load_weights()
        self._open = True
        try:
            yield
        finally:
            self._open = False
            for future in self._pending:
                future.cancel()
            self._pending = {}

    def add(self, request: Request) -> None:
        if not self._open:
            raise RuntimeError("Requests must be added inside a session.")
        body = self.translator.fields(request) | {
            "prompt": request.prompt.tolist(),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "return_weight_versions": True,
        }
        future = self._client.submit("POST", "/v1/completions", body, body["max_tokens"] * _SECONDS_PER_TOKEN)
        self._pending[future] = request

    def step(self) -> list[tuple[Request, Completion]]:
        if not self._pending:
            return []
        done, _ = wait(self._pending, _STEP_SECONDS, FIRST_COMPLETED)
        finished = []
        for future in done:
            request, answer = self._pending.pop(future), future.result()["choices"][0]
            if any(span["version"] != self._version for span in answer["weight_versions"] or []):
                raise RuntimeError(_REPLACED)
            logps = answer["logprobs"] and answer["logprobs"]["token_logprobs"]
            reasons = answer["finish_reason"], answer["stop_reason"]
            finished.append((request, self.translator.build_completion(request, answer["token_ids"], logps, *reasons)))
        return finished

    def close(self) -> None:
        self._broadcaster.close()
        self._version = None

    def _load_weights(self) -> None:
        # A server that has left the NCCL group would never answer the broadcast.
        if self._version and self._client.get("/weight_info")["weight_version"] != self._version:
            self.close()
            raise RuntimeError(_REPLACED)
        version = broadcast_object_list([uuid.uuid4().hex])[0]
        self._accelerator.wait_for_everyone()  # pausing would abort the requests of a rank in the last session
        if self._accelerator.is_main_process:
            if self._client.get("/is_sleeping")["is_sleeping"]:
                self._client.post("/wake_up")
            # It stays paused if the update fails, and so never answers with part of the weights.
            self._client.post("/pause?mode=abort&clear_cache=true")
        with self._stream.activate():
            self._broadcaster.send(version)
        self._version = version
        if self._accelerator.is_main_process:
            self._client.post("/resume")
        self._accelerator.wait_for_everyone()


def _fetch_server_info(client: Client) -> dict[str, Any]:
    from vllm import __version__

    client.wait_until_up()
    client.get("/v1/models")  # needs the API key
    version = client.get("/version")["version"]
    check(
        version.split(".")[:2] == __version__.split(".")[:2],
        f"The server runs vLLM {version} and the trainer {__version__}. Install the same release for both.",
    )
    client.get("/is_sleeping")  # needs the development routes, and an engine that is not stuck
    return client.get("/server_info?config_format=json")


def _validate_server_config(config: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
    check(
        (config["weight_transfer_config"] or {}).get("backend") == "nccl",
        """The vLLM server cannot take weights. Start it with `--weight-transfer-config '{"backend": "nccl"}'`.""",
    )
    check(
        "thinking_token_budget" not in extras or config["reasoning_config"] is not None,
        "`thinking_token_budget` needs a vLLM server that was started with `--reasoning-parser`.",
    )


def _validate_served_model(served: Mapping[str, Any], transformer: Any, trust_remote_code: bool) -> None:
    """The server must compute what `transformer` does once it has its weights. `served` is vLLM's `ModelConfig`."""
    check(served["quantization"] is None, "The vLLM server is quantized, but gets dense weights. Serve a dense model.")
    config, multimodal_config = transformer.config, served["multimodal_config"]
    check(
        not multimodal_config or multimodal_config["language_model_only"] or config.get_text_config() is not config,
        f"The vLLM server is multimodal, but {type(transformer).__name__} has only the language model's weights. "
        "Start the server with `--language-model-only`.",
    )
    if not transformer.name_or_path:
        return  # a model that was built from a config has no checkpoint to differ from
    # The server does not report its config, only its source and its overrides.
    checkpoint = Checkpoint.from_model(transformer, trust_remote_code)
    if served["model"] == checkpoint.name:
        checkpoint = replace(checkpoint, hub_options={**checkpoint.hub_options, "revision": served["revision"]})
    if differences := checkpoint.compute_config_overrides(config, applied=served["hf_overrides"]):
        overrides = shlex.quote(json.dumps(checkpoint.compute_config_overrides(config)))
        raise ValueError(
            f"The vLLM server's config differs from the model's in: {', '.join(differences)}. Start it with "
            f"`--hf-overrides {overrides}`, or on a checkpoint or `--revision` with the model's config."
        )
