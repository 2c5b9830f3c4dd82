"""Start vLLM or find its server, and refuse at once what could not work."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from burnish.declare import check, check_choice
from burnish.extras import require
from burnish.generation.protocol import Generator, Request, Sampling
from burnish.generation.vllm.colocate import ColocatedGenerator
from burnish.generation.vllm.options import VLLMOptions
from burnish.generation.vllm.sampling import Translator, best_logprobs_mode, checked_extras, is_exact
from burnish.generation.vllm.server import ServerGenerator
from burnish.generation.vllm.weights import check_sendable

logger = logging.getLogger(__name__)

_MAX_STOP_STRINGS = 64  # vLLM's default is 4


def connect(
    model: nn.Module,
    tokenizer: Any,
    accelerator: Accelerator,
    options: VLLMOptions,
    *,
    sampling: Sampling,
    extra_sampling: Mapping[str, Any],
    max_requests: int,
    trust_remote_code: bool = False,
) -> Generator:
    """Call this on every rank.

    `sampling` is what nearly all requests will use, `extra_sampling` goes to vLLM's SamplingParams, and `max_requests`
    is how many requests one rank adds at once.
    """
    check_choice("vllm_mode", options.vllm_mode, ("colocate", "server"))
    extras = checked_extras(extra_sampling, options.vllm_structured_outputs_regex)
    check_sendable(model)
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("VLLM_MAX_STOP_STRINGS", str(_MAX_STOP_STRINGS))
    require("vllm", extra="vllm", feature="`use_vllm`")
    check(torch.cuda.is_available(), "`use_vllm` needs a CUDA device. Leave it out to use the built-in engine.")

    best_mode = best_logprobs_mode(sampling)
    # vLLM checks the values here, before it takes minutes to start.
    translator = Translator(extras, best_mode, max_length=2, tokenizer=tokenizer, max_stop_strings=0)
    translator.fields(Request(np.zeros(1, np.int64), 1, sampling))

    generator: ServerGenerator | ColocatedGenerator
    if options.vllm_mode == "server":
        generator = ServerGenerator(model, tokenizer, accelerator, options, extras, trust_remote_code)
    else:
        generator = ColocatedGenerator(
            model, tokenizer, accelerator, options, extras, best_mode, max_requests, trust_remote_code
        )

    if accelerator.is_main_process and not is_exact(generator.translator.logprobs_mode, sampling, extras):
        logger.warning(
            "Differences between vLLM and training will not be corrected, as vLLM cannot tell the log-probs that "
            "training uses. It can %s.",
            f"if the server is started with `--logprobs-mode {best_mode}`"
            if is_exact(best_mode, sampling, extras)
            else "at temperature 1 or without filters and penalties, and never with structured outputs",
        )
    return generator
