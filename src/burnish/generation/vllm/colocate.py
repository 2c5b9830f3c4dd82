"""vLLM inside each training process, on its GPU."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate import Accelerator
from torch import distributed, nn

from burnish.declare import check
from burnish.generation.protocol import MIXED_DTYPES, Completion, Generator, Request
from burnish.generation.vllm.checkpoint import Checkpoint
from burnish.generation.vllm.isolation import EngineStream, preserve_process_state
from burnish.generation.vllm.options import VLLMOptions
from burnish.generation.vllm.sampling import Translator, build_sampling_params, find_reasoning_delimiters
from burnish.generation.vllm.weights import checkpoint_tensors
from burnish.models.loading import transformer_of

# vLLM sets memory aside for the largest batch that it may run, and has only a share of the GPU.
_MAX_BATCH_TOKENS, _MAX_BATCH_REQUESTS = 4096, 1024
# A rank with nothing to do calls `step` rarely, and those that share its engine wait for it each time.
_SHARED_STEPS = 16
_FIT_TO_MEMORY = -1  # as `max_model_len`: the model's limit, or less if the KV cache cannot hold one such sequence


class ColocatedGenerator(Generator):
    """Under tensor parallelism, the ranks that share an engine must add the same requests and step together."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        accelerator: Accelerator,
        options: VLLMOptions,
        extras: Mapping[str, Any],
        logprobs_mode: str,
        max_requests: int,
        trust_remote_code: bool,
    ) -> None:
        from vllm import LLM, envs
        from vllm.config.reasoning import ReasoningConfig

        self._model, self._device, self._rank = model, accelerator.device, accelerator.process_index
        self._sleeps, self._peers = options.vllm_enable_sleep_mode, options.vllm_tensor_parallel_size
        check(
            self._peers > 0 and accelerator.num_processes % self._peers == 0,
            f"`vllm_tensor_parallel_size` must divide the number of processes, {accelerator.num_processes}.",
        )
        self._group = distributed.new_subgroups(self._peers, backend="gloo")[0] if self._peers > 1 else None

        transformer = transformer_of(model)
        checkpoint = Checkpoint.from_model(transformer, trust_remote_code)
        self._dtype = MIXED_DTYPES.get(accelerator.mixed_precision, transformer.dtype)
        # The checkpoint may have no tokenizer, or one without the tokens that were added for training.
        self._tokenizer_directory = TemporaryDirectory(prefix="burnish-tokenizer-")
        tokenizer.save_pretrained(self._tokenizer_directory.name)
        arguments = dict(
            hf_overrides=checkpoint.compute_config_overrides(transformer.config),
            **checkpoint.get_engine_arguments(),
            tokenizer=self._tokenizer_directory.name,
            language_model_only=True,  # each update must load every weight, and the model may have no vision encoder
            model_impl=options.vllm_model_impl,
            dtype=str(self._dtype).removeprefix("torch."),
            distributed_executor_backend="external_launcher" if accelerator.num_processes > 1 else "uni",
            tensor_parallel_size=self._peers,
            gpu_memory_utilization=options.vllm_gpu_memory_utilization,
            enable_extensible_kv_cache=False,  # it would cap the memory of training too
            max_model_len=options.vllm_max_model_length or _FIT_TO_MEMORY,
            max_num_seqs=min(max_requests * self._peers, _MAX_BATCH_REQUESTS),
            max_num_batched_tokens=_MAX_BATCH_TOKENS,
            enable_sleep_mode=self._sleeps,
            logprobs_mode=logprobs_mode,
            weight_transfer_config={"backend": "inproc"},
        )
        if "thinking_token_budget" in extras:
            start, end = find_reasoning_delimiters(tokenizer)
            arguments["reasoning_config"] = ReasoningConfig(reasoning_start_str=start, reasoning_end_str=end)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are handed over by reference
        self._stream = EngineStream(self._device)
        with preserve_process_state(self._device), self._stream.activate():
            self._llm = LLM(**arguments)
            self._llm.init_weight_transfer_engine({"init_info": {}})
            self._sleep()

        self.max_length = self._llm.model_config.max_model_len
        self.translator = Translator(extras, logprobs_mode, self.max_length, tokenizer, envs.VLLM_MAX_STOP_STRINGS)
        self._numbers = count()
        self._unsent: list[tuple[str, list[int], dict[str, Any]]] = []
        self._own: dict[str, Request] = {}
        self._running: set[str] = set()  # with those of the other ranks
        self._open = False

    @contextmanager
    def session(self) -> Iterator[None]:
        with self._stream.activate():
            try:
                self._load_weights()
                self._open = True
                yield
                while not self._exchange(leaving=True):
                    self._advance()
            finally:
                self._open = False
                self._llm.llm_engine.abort_request(sorted(self._running))
                self._unsent, self._own, self._running = [], {}, set()
                self._sleep()

    def add(self, request: Request) -> None:
        if not self._open:
            raise RuntimeError("Requests must be added inside a session.")
        name = f"{self._rank}-{next(self._numbers)}"
        self._unsent.append((name, request.prompt.tolist(), self.translator.fields(request)))
        self._own[name] = request

    def step(self) -> list[tuple[Request, Completion]]:
        self._exchange(leaving=False)
        finished = []
        for output in self._advance():
            if request := self._own.pop(output.request_id, None):
                answer = output.outputs[0]
                ids, tables = answer.token_ids, answer.logprobs
                logps = tables and [table[token].logprob for token, table in zip(ids, tables, strict=True)]
                reasons = answer.finish_reason, answer.stop_reason
                finished.append((request, self.translator.build_completion(request, ids, logps, *reasons)))
        return finished

    def _load_weights(self) -> None:
        if self._sleeps:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["weights"])  # the cache comes last, to leave room for gathering
        self._llm.start_weight_update()
        weights = checkpoint_tensors(self._model, self._device, self._dtype)
        self._llm.update_weights({"update_info": {"weights": weights}})
        self._llm.finish_weight_update()
        if self._sleeps:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["kv_cache"])
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM did not drop the prefixes that it cached with the old weights.")

    def _sleep(self) -> None:
        if self._sleeps:
            self._llm.sleep(level=2)  # discards the weights, as each session brings its own

    def _exchange(self, leaving: bool) -> bool:
        """Give the engine the new requests of all its ranks. Returns whether they are all leaving the session."""
        from vllm.inputs import tokens_input

        news = [(self._unsent, leaving)] * self._peers
        if self._group is not None:
            distributed.all_gather_object(news, news[0], group=self._group)
        self._unsent = []
        for requests, _ in news:
            for name, prompt, fields in requests:
                self._llm.llm_engine.add_request(name, tokens_input(prompt), build_sampling_params(fields))
                self._running.add(name)
        return all(is_leaving for _, is_leaving in news)

    def _advance(self) -> list[Any]:
        finished = []
        for _ in range(1 if self._group is None else _SHARED_STEPS):
            if self._running:
                finished += [output for output in self._llm.llm_engine.step() if output.finished]
                self._running -= {output.request_id for output in finished}
        return finished
