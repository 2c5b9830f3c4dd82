"""What goes to vLLM is a checkpoint of the model in training, which stays as it was."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlavaConfig, LlavaForConditionalGeneration

from burnish.generation.vllm.weights import check_sendable, checkpoint_tensors
from tests import tiny
from tests.generation.vllm_checks import PROMPT, nudge

IDS = torch.from_numpy(PROMPT)[None]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def sent(model, dtype=torch.float32):
    check_sendable(model)
    pairs = list(checkpoint_tensors(model, torch.device("cpu"), dtype))
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def llava():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(text_config=tiny.model().config, vision_config=vision | {"image_size": 8, "patch_size": 4})
    return LlavaForConditionalGeneration(config)


MODELS = {
    "tied": lambda: tiny.model(tie_word_embeddings=True),
    "fused experts": lambda: tiny.model("qwen3_moe", **EXPERTS),
    "renamed experts": lambda: tiny.model("mixtral", num_local_experts=4),
    "a router's buffer": lambda: tiny.model("glm4_moe", n_routed_experts=8, moe_intermediate_size=24),
    "renamed vision keys": llava,
}


@pytest.mark.parametrize("name", MODELS)
def test_names_and_values_are_those_of_the_checkpoint(name, tmp_path):
    built = MODELS[name]()
    built.save_pretrained(tmp_path)
    stored, found = load_file(tmp_path / "model.safetensors"), sent(type(built).from_pretrained(tmp_path))
    assert set(found) == set(stored)
    assert all(torch.equal(found[key], stored[key]) for key in stored)
    assert name == "tied" or name == "a router's buffer" or set(stored) != set(built.state_dict())


def test_matrices_take_the_engines_type_and_wrappers_leave_no_trace():
    model = tiny.model()
    names = set(model.state_dict())
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    found = sent(model, torch.bfloat16)
    assert set(found) == names
    assert {(each.ndim, each.dtype) for each in found.values()} == {(2, torch.bfloat16), (1, torch.float32)}


def assert_equivalent(model, folder, tolerance=1e-5):
    """A plain model that loads what is sent computes the same."""
    before = {name: each.clone() for name, each in model.state_dict().items()}
    tensors = sent(model)
    assert set(tensors) == set(load_file(folder / "model.safetensors"))
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    base_logits = AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
    (folder / "sent").mkdir()
    (folder / "sent" / "config.json").write_bytes((folder / "config.json").read_bytes())
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "sent" / "model.safetensors")
    expected = model.eval()(input_ids=IDS).logits
    assert tiny.relative_error(AutoModelForCausalLM.from_pretrained(folder / "sent")(IDS).logits, expected) < tolerance
    assert tiny.relative_error(base_logits, expected) > 0.05


ADAPTERS = {
    "plain": ("llama", {}, {"target_modules": "all-linear"}),
    "ranks and scales": ("llama", {}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "lora_alpha": 32}),
    "DoRA": ("llama", {}, {"target_modules": "all-linear", "use_dora": True}),
    "transposed DoRA": ("gpt2", {}, {"fan_in_fan_out": True, "use_dora": True}),
    "biases": ("qwen2", {}, {"target_modules": ["q_proj"], "bias": "all"}),
    "vocabulary": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "whole modules": ("llama", {}, {"modules_to_save": ["lm_head", "embed_tokens", "mlp"]}),
    "tied whole modules": (
        "llama",
        {"tie_word_embeddings": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "experts": (
        "qwen3_moe",
        EXPERTS,
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_added_to_a_copy(name, tmp_path):
    peft = pytest.importorskip("peft")
    family, sizes, options = ADAPTERS[name]
    base = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path, family, **sizes))
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    if "target_parameters" not in options:
        model.add_adapter("idle", peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    nudge(model)
    assert_equivalent(model, tmp_path)


def test_qlora_is_sent_dense(tmp_path):
    peft, _ = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    from burnish.models.loading import keep_quantised_layers_trainable, load_model

    folder = tiny.save(tmp_path, "qwen2", hidden_size=64, intermediate_size=64, num_key_value_heads=4)
    base = load_model(folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu")
    keep_quantised_layers_trainable(base)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    nudge(model)
    assert_equivalent(model, tmp_path, tolerance=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("IA3Config", {}, "IA3Config"),
        ("LoraConfig", {"trainable_token_indices": [5]}, "trainable_token_indices"),
        ("LoraConfig", {"lora_bias": True}, "lora_bias"),
        ("LoraConfig", {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "ALora"),
        ("LoraConfig", {"modules_to_save": ["lm_head"]}, "trains them apart"),
        ("LoraConfig", {"target_modules": ["embed_tokens"]}, "trains them apart"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_no_checkpoint_equals_is_refused(kind, options, message):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny.model("qwen2", tie_word_embeddings=True), getattr(peft, kind)(**options))
    with pytest.raises(ValueError, match=message):
        check_sendable(model)
