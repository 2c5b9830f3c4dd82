"""The generator that suits how a model is trained."""

from typing import Any

from accelerate import Accelerator, DistributedType
from torch import nn

from burnish.data.sample import Sample
from burnish.declare import check
from burnish.extras import require
from burnish.generation.builtin import BuiltInGenerator
from burnish.generation.protocol import MIXED_DTYPES, Generator, Sampling
from burnish.generation.replica import GatheringGenerator
from burnish.models.compiled_layers import CompileOptions
from burnish.trainers.online.config import OnlineConfig


def built_in_generator(model: nn.Module, tokenizer: Any, accelerator: Accelerator, **options: Any) -> BuiltInGenerator:
    """Call it before training wraps the model."""
    plugin = accelerator.state.deepspeed_plugin
    options["autocast_dtype"] = MIXED_DTYPES.get(accelerator.mixed_precision)
    if accelerator.distributed_type == DistributedType.FSDP or (plugin and plugin.zero_stage == 3):
        return GatheringGenerator(model, tokenizer, accelerator.device, **options)
    return BuiltInGenerator(model, tokenizer, **options)


def generator_for(
    model: nn.Module,
    tokenizer: Any,
    accelerator: Accelerator,
    args: OnlineConfig,
    sampling: Sampling,
    max_requests: int,
    pictured: Sample | None = None,
    compile_options: CompileOptions | None = None,
) -> Generator:
    """vLLM or the built-in one, as `args` say."""
    if args.use_vllm:
        check(pictured is None, "`use_vllm` takes no images. Leave it out.")
        require("aiohttp", extra="vllm", feature="`use_vllm`")
        from burnish.generation.vllm.connect import connect

        return connect(
            model,
            tokenizer,
            accelerator,
            args,
            sampling=sampling,
            extra_sampling=args.other_generation_options,
            max_requests=max_requests,
            trust_remote_code=args.trust_remote_code,
        )
    check(not args.vllm_structured_outputs_regex, "`vllm_structured_outputs_regex` needs `use_vllm`.")
    return built_in_generator(
        model,
        tokenizer,
        accelerator,
        cache_bytes=args.generation_cache_gb and int(args.generation_cache_gb * 2**30),
        generate_options=args.other_generation_options,
        pictured=pictured,
        compile_options=compile_options,
    )
