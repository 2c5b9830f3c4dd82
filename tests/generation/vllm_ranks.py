"""One of two CPU ranks that share a colocated engine, have unequal work, and hold a model sharded by FSDP2."""

import copy
import os
import time

import peft
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from burnish.generation.protocol import Request, Sampling
from tests.generation import vllm_mocks, vllm_source
from tests.generation.vllm_checks import PROMPT, assert_current, nudge


def main(folder):
    rank = int(os.environ["RANK"])
    distributed.init_process_group("gloo", rank=rank, world_size=2)
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], use_dora=True, modules_to_save=["lm_head"])
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
    nudge(model)
    whole = copy.deepcopy(model)
    with vllm_source.imported() as vllm:
        vllm.LLM = vllm_mocks.LLM
        generator = vllm_mocks.connect(model, Sampling(), vllm_tensor_parallel_size=2, vllm_enable_sleep_mode=True)
        for module in (*model.get_base_model().model.layers, model):
            fully_shard(module, mesh=distributed.init_device_mesh("cpu", (2,)))
        for turns in ((3, 1), (0, 2)):
            with generator.session():
                for turn in range(turns[rank]):
                    time.sleep(0.02)  # as while a tool runs
                    assert generator.step() == []
                    requests = [Request(PROMPT, 2 + rank, seed=seed) for seed in range(1 + 10 * turn)]
                    for completion in generator.generate(requests):
                        assert len(completion.ids) == 2 + rank
                        assert_current(whole, completion)
    distributed.barrier()
    os._exit(0)  # gloo's threads may abort an ordinary exit
