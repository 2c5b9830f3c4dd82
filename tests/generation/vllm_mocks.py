"""Stand-ins for vLLM's GPU engine, behind its real parameter classes and signatures."""

import functools
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TopPLogitsWarper
from transformers.utils import cached_file

from burnish.generation.vllm.connect import connect as connect_on_cuda
from burnish.generation.vllm.options import VLLMOptions
from tests import tiny
from tests.generation import vllm_source as source
from tests.generation.vllm_source import like

MAX_LENGTH = 64


def connect(model, sampling, extra_sampling=None, tokenizer=None, **options):
    accelerator = Accelerator(cpu=True)
    settings = {"sampling": sampling, "extra_sampling": extra_sampling or {}, "max_requests": 8}
    with mock.patch("burnish.generation.vllm.connect.torch"):
        return connect_on_cuda(
            model, tokenizer or tiny.tokenizer(), accelerator, VLLMOptions(use_vllm=True, **options), **settings
        )


class Engine:
    """Keeps the rules of vLLM's worker and sampler, and fails where those would serve stale weights or hang."""

    def __init__(
        self, name, logprobs_mode, revision=None, hf_overrides=None, tokenizer=None, language_model_only=False
    ):
        config = AutoConfig.from_pretrained(name, revision=revision)
        methods = source.load_class_methods("config.model", "ModelConfig", "_apply_dict_overrides", "_update_nested")
        methods._apply_dict_overrides(config, hf_overrides or {})
        self.model = AutoModelForCausalLM.from_pretrained(name, revision=revision, config=config.get_text_config())
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer or name, revision=revision)
        stored_names = load_file(cached_file(name, "model.safetensors", revision=revision))
        self.names = {name for name in stored_names if not (language_model_only and ".visual." in name)}
        self.logprobs_mode = logprobs_mode
        self.asleep, self.loaded, self.updating = set(), set(self.names), False
        self.version, self.cached_versions, self.updates = "default", set(), 0
        self.fails_to_load = False

    def sleep(self):
        self.asleep, self.loaded, self.cached_versions = {"weights", "kv_cache"}, set(), set()

    def start_update(self):
        assert not self.updating, "an update is already active"
        self.updating, self.loaded = True, set()

    def load(self, weights):
        assert self.updating and "weights" not in self.asleep
        for name, tensor in weights:
            if self.fails_to_load:
                self.updating = False
                raise RuntimeError(f"cannot load {name}")
            if name in self.names or ".visual." not in name:
                self.model.state_dict()[name.replace(".language_model.", ".")].copy_(tensor)
                self.loaded.add(name)

    def finish_update(self):
        assert self.updating
        self.updating, self.updates = False, self.updates + 1
        assert self.loaded == self.names, "the update left out weights"

    @torch.no_grad()
    def complete(self, prompt, params):
        from vllm.logprobs import Logprob
        from vllm.outputs import CompletionOutput

        assert not self.asleep and not self.updating and self.loaded == self.names
        self.cached_versions.add(self.updates)
        assert len(self.cached_versions) == 1, "a prefix was cached with older weights"
        assert len(prompt) + params.max_tokens <= MAX_LENGTH
        params.update_from_generation_config({}, self.tokenizer.eos_token_id)
        output = CompletionOutput(0, "", [], None, None if params.logprobs is None else [], finish_reason="length")
        rng = torch.Generator().manual_seed(params.seed)
        for position in range(params.max_tokens):
            raw = self.model(torch.tensor([prompt + output.token_ids])).logits[0, -1]
            logits = raw.clone()
            for token, bias in (params.logit_bias or {}).items():
                logits[token] += bias
            if position < params.min_tokens:
                logits[list(params.all_stop_token_ids)] = -torch.inf
            logits = TopPLogitsWarper(params.top_p)(None, logits[None] / (params.temperature or 1))[0]
            token = int(logits.softmax(0).multinomial(1, generator=rng) if params.temperature else logits.argmax())
            output.token_ids.append(token)
            if output.logprobs is not None:
                scored = {"raw_logprobs": raw, "processed_logprobs": logits}[self.logprobs_mode]
                output.logprobs.append({token: Logprob(scored.log_softmax(0)[token].item())})
            text = self.tokenizer.decode(output.token_ids)
            reasons = [each for each in (*params.stop_token_ids, params.eos_token_id) if each == token]
            if reasons := reasons + [each for each in params.stop if each in text]:
                output.finish_reason, output.stop_reason = "stop", reasons[0]
                break
        return output


def check_like(module, owner):
    """Check a method's arguments against vLLM's, and that it runs on the stream on which the engine was built."""

    def decorate(method):
        @functools.wraps(method)
        def run_on_stream(self, *arguments, **keywords):
            assert vars(self).setdefault("stream", torch.cpu.current_stream()) is torch.cpu.current_stream()
            return method(self, *arguments, **keywords)

        return like(module, owner)(run_on_stream)

    return decorate


_llm, _offline = check_like("entrypoints.llm", "LLM"), check_like("entrypoints.rl.offline", "RLOfflineMixin")
_engine = check_like("v1.engine.llm_engine", "LLMEngine")


class LLM:
    """`vllm.LLM`, and its `llm_engine` too."""

    @_llm
    def __init__(self, model, **arguments):
        from vllm import envs

        known = {*source.signature("entrypoints.llm", "LLM.__init__").parameters}
        assert set(arguments) <= known | source.fields("engine.arg_utils", "EngineArgs")
        assert arguments["dtype"] in source.choices("config.model", "ModelDType")
        assert arguments["model_impl"] in source.choices("config.model", "ModelImpl")
        assert arguments["logprobs_mode"] in source.choices("config.model", "LogprobsMode")
        backends = source.choices("config.parallel", "DistributedExecutorBackend")
        assert arguments["distributed_executor_backend"] in backends
        assert set(arguments["weight_transfer_config"]) <= source.fields(
            "config.weight_transfer", "WeightTransferConfig"
        )
        assert arguments["config_format"] in source.choices("transformers_utils.config", "ConfigFormat")
        assert arguments["load_format"] in source.choices("model_executor.model_loader", "LoadFormats")
        assert set(arguments.get("reasoning_config", ())) <= source.fields("config.reasoning", "ReasoningConfig")
        names = ("logprobs_mode", "revision", "hf_overrides", "tokenizer", "language_model_only")
        self.engine = Engine(model, **{name: arguments.get(name) for name in names})
        self.arguments, self.running = arguments, {}

        # The cache holds MAX_LENGTH tokens, which is less than the model's limit.
        max_length = arguments["max_model_len"] or self.engine.model.config.max_position_embeddings
        assert max_length <= MAX_LENGTH, "the KV cache cannot hold one sequence"
        self.llm_engine = self
        self.model_config = SimpleNamespace(max_model_len=MAX_LENGTH if max_length == -1 else max_length)

        # The side effects of vLLM's GPU worker.
        torch.set_float32_matmul_precision(envs.VLLM_FLOAT32_MATMUL_PRECISION)
        torch.set_num_threads(1)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(arguments.get("seed", 0))

    @_llm
    def sleep(self, level):
        assert self.arguments["enable_sleep_mode"]
        self.engine.sleep()

    @_llm
    def wake_up(self, tags):
        assert set(tags) <= self.engine.asleep
        self.engine.asleep -= set(tags)

    @_llm
    def reset_prefix_cache(self, reset_running_requests=False):
        self.engine.cached_versions.clear()
        return True

    @_offline
    def init_weight_transfer_engine(self, request):
        assert request["init_info"] == {}

    @_offline
    def start_weight_update(self):
        self.engine.start_update()

    @_offline
    def update_weights(self, request):
        info = request["update_info"]
        assert set(info) == source.fields("distributed.weight_transfer.inproc_engine", "InprocWeightTransferUpdateInfo")
        self.engine.load(info["weights"])

    @_offline
    def finish_weight_update(self):
        self.engine.finish_update()

    @_engine
    def add_request(self, request_id, prompt, params):
        assert isinstance(request_id, str) and request_id not in self.running
        assert params.thinking_token_budget is None or "reasoning_config" in self.arguments
        self.running[request_id] = prompt["prompt_token_ids"], params

    @_engine
    def abort_request(self, request_ids):
        for name in request_ids:
            del self.running[name]

    @_engine
    def step(self):
        from vllm.outputs import RequestOutput

        if (ranks := self.arguments["tensor_parallel_size"]) > 1:
            batches = [None] * ranks
            torch.distributed.all_gather_object(batches, list(self.running))
            assert all(batch == batches[0] for batch in batches)
        name = next(iter(self.running))
        prompt, params = self.running.pop(name)
        return [RequestOutput(name, None, prompt, None, [self.engine.complete(prompt, params)], finished=True)]
