"""The options of the online trainers. This module imports nothing heavy."""

from dataclasses import dataclass
from typing import Any

from burnish.declare import option
from burnish.generation.vllm.options import VLLMOptions
from burnish.trainers.options import ReferenceSyncOptions, TrainerOptions, refused


@dataclass
class OnlineOptions(VLLMOptions, TrainerOptions):
    remove_unused_columns: bool = option(False, "Hide the dataset's other columns from reward functions.")
    shuffle_dataset: bool = option(True, "Take prompts in a new order in each epoch.")
    chat_template_kwargs: dict[str, Any] | str | None = option(None, "Arguments for the chat template.")
    dataset_num_proc: int | None = option(None, "No effect: prompts are encoded as they are played.")
    pad_to_multiple_of: int | str | None = option(None, "No effect: padding is never computed.")
    reward_weights: list[float] | None = option(None, "The weight of each reward function. By default, 1.")

    temperature: float = option(1.0, "The temperature at which tokens are drawn and scored.")
    top_k: int = option(0, "Draw only from this many likeliest tokens, unless it is 0.")
    top_p: float = option(1.0, "Draw only from the likeliest tokens that together have this probability.")
    min_p: float | None = option(None, "Draw no token below this share of the likeliest one's probability.")
    repetition_penalty: float = option(1.0, "Above 1, makes tokens of the prompt and completion less likely again.")
    generation_kwargs: dict[str, Any] | str | None = option(
        None, "More arguments of `generate` or vLLM, such as `stop_strings`. They override the options above."
    )
    generation_cache_gb: float | None = option(
        None, "Most memory for the built-in generator's keys and values. By default, 60% of what is free."
    )
    ds3_gather_for_generation: bool = option(True, "Gather sharded weights to generate. It cannot be turned off.")

    log_completions: bool = option(
        False, "At each log, save the latest completions in `completions/`, print them, and send them to reporters."
    )
    num_completions_to_print: int | None = option(
        None, "Completions printed at each log. By default, 1, or all with `log_completions`."
    )
    log_unique_prompts: bool = option(False, "Send reporters one completion for each prompt.")
    log_completions_hub_repo: str | None = option(None, "A dataset on the Hub to upload logged completions to.")


@dataclass
class GroupOptions(ReferenceSyncOptions, OnlineOptions):
    learning_rate: float = option(1e-6, "The peak learning rate.")
    num_generations: int = option(8, "Completions of each prompt, which form a group.")
    num_generations_eval: int | None = option(None, "The same in evaluation. By default, `num_generations`.")
    max_completion_length: int | None = option(512, "Most tokens after the prompt, over all turns.")
    generation_batch_size: int | None = option(
        None, "Completions sampled together, over all ranks. By default, those of one optimizer step."
    )
    steps_per_generation: int | None = option(None, "The same, counted in micro-batches.")
    num_iterations: int = option(1, "How many times each completion is trained on.")
    dynamic_sampling: bool = option(False, "Replace groups whose rewards are all equal, from further prompts (DAPO).")
    dynamic_sampling_max_batches: int = option(8, "Most batches that are sampled to fill one.")
    priority_sampling: bool = option(False, "Draw prompts more often the more their groups' rewards vary.")
    priority_floor: float = option(0.1, "What is added to each priority, so that no prompt is given up for good.")
    priority_update_rate: float = option(0.3, "How far a prompt's priority moves towards its latest group's spread.")
    mask_truncated_completions: bool = option(False, "Do not train on completions that the length limit cut short.")

    beta: float = option(0.0, "The weight of the KL divergence from the reference. At 0 there is no reference.")
    epsilon: float = option(0.2, "How far below 1 the importance ratio is clipped.")
    epsilon_high: float | None = option(None, "How far above 1. By default, `epsilon`. For cispo, the cap: 5.")
    disable_dropout: bool = option(False, "Turn off dropout in the model.")

    cache_implementation: str | None = option(None, "No effect: the generator has its own cache.")
    use_transformers_continuous_batching: bool = option(False, "No effect: batching is always continuous.")
    transformers_continuous_batching_config: dict[str, Any] | str | None = option(
        None, "No effect, for the same reason."
    )
    use_transformers_paged: bool = option(False, "No effect: the generator has its own cache.")
    log_multimodal: bool = option(True, "No effect: logs hold only text.")


@dataclass
class GRPOOptions(GroupOptions):
    loss_type: str = option(
        "dapo",
        "The loss of a token, and how it is averaged.",
        choices=("grpo", "dapo", "bnpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo", "opmd"),
    )
    importance_sampling_level: str = option(
        "token", "A ratio for each token, or their geometric mean (GSPO).", choices=("token", "sequence")
    )
    scale_rewards: str | None = option(
        None, "Divide advantages by the spread of the `group` or `batch`, or `none`. By default, group; for opmd, none."
    )
    multi_objective_aggregation: str = option(
        "sum_then_normalize",
        "Whether several rewards are summed before or after each is standardised in its group.",
        choices=("sum_then_normalize", "normalize_then_sum"),
    )
    delta: float | None = option(None, "A ceiling on the importance ratio, also for negative advantages.")
    use_bias_correction_kl: bool = option(True, "Weight the KL term by the importance ratio.")
    top_entropy_quantile: float = option(1.0, "Train only on this share of tokens, those of highest entropy.")
    off_policy_mask_threshold: float | None = option(
        None, "Leave out completions with a negative advantage whose mean log-prob has fallen by more than this."
    )
    cast_lm_head_to_fp32: bool = option(False, "Compute logits in fp32.")

    sapo_temperature_pos: float = option(1.0, "The sharpness of sapo's gate for positive advantages.")
    sapo_temperature_neg: float = option(1.05, "The same for negative ones.")
    vespo_k_pos: float = option(2.0, "The power of vespo's weight for positive advantages.")
    vespo_k_neg: float = option(3.0, "The same for negative ones.")
    vespo_lambda_pos: float = option(3.0, "The decay of vespo's weight for positive advantages.")
    vespo_lambda_neg: float = option(2.0, "The same for negative ones.")
    opmd_tau: float = option(1.0, "The strength of opmd's regularisation.")
    opmd_baseline: str = option(
        "mean", "The mean of a group's rewards, or their log-mean-exp at `opmd_tau`.", choices=("mean", "logavgexp")
    )

    entropy_coef: float = option(0.0, "The weight of a bonus for entropy.")
    use_adaptive_entropy: bool = option(False, "Give the bonus only below `entropy_target`, and tune its weight.")
    entropy_target: float = option(0.2, "The mean entropy of a token to stay above, in nats.")
    entropy_coef_delta: float = option(0.005, "How far the weight moves in a step.")
    entropy_coef_min: float = option(0.0, "The lowest weight.")
    entropy_coef_max: float = option(1.0, "The highest weight.")

    max_tool_calling_iterations: int | None = option(None, "Most turns in which tools answer. By default, any number.")
    tool_timeout: float | None = option(300.0, "Seconds after which a tool's call becomes an error for the model.")

    vllm_importance_sampling_correction: bool = option(True, "Weight tokens by how vLLM's probabilities differ.")
    vllm_importance_sampling_mode: str = option(
        "sequence_mask",
        "Whether weights are by token or sequence, and whether one out of bounds is cut to them or set to 0.",
        choices=("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    )
    vllm_importance_sampling_clip_min: float | None = option(None, "The weights' lower bound.")
    vllm_importance_sampling_clip_max: float | None = option(3.0, "The weights' upper bound.")
    vllm_importance_sampling_cap: float | None = option(None, "TRL 1.5's name for the upper bound.")


@dataclass
class RLOOOptions(GroupOptions):
    num_generations: int = option(2, "Completions of each prompt, which form a group.")
    beta: float = option(0.05, "The weight of the KL divergence that is taken off each reward.")
    normalize_advantages: bool = option(False, "Standardise the advantages of each generation batch.")
    reward_clip_range: list[float] | None = option(None, "The lowest and highest reward.")


@dataclass
class OnlineDPOOptions(ReferenceSyncOptions, OnlineOptions):
    learning_rate: float = option(5e-7, "The peak learning rate.")
    temperature: float = option(0.9, "The temperature at which tokens are drawn. They are scored at 1.")
    max_new_tokens: int = option(64, "Most tokens in a completion.")
    max_length: int | None = option(
        None, "In training, cut the start of a prompt to fit this with its longer completion. By default, none is cut."
    )
    missing_eos_penalty: float | None = option(None, "Taken off the reward of a completion that has no EOS.")

    loss_type: str = option("sigmoid", "The loss of a pair.", choices=("sigmoid", "ipo"))
    beta: list[float] = option(
        [0.1], "How strongly the model is held to the reference. With several, one for each epoch, and then the last."
    )
    disable_dropout: bool = option(True, "Turn off dropout in the model.")
    router_aux_loss_coef: float | None = option(0.0, "Weight of a mixture-of-experts model's load-balancing loss.")

    reward_model_path: str | None = option(None, "On the command line, a sequence classifier, as the last reward.")
    vllm_gpu_memory_utilization: float = option(0.55, "The share of each GPU's memory that a colocated vLLM takes.")
    cache_implementation: str | None = option(None, "No effect: the generator has its own cache.")


@dataclass
class PPOOptions(OnlineOptions):
    derived = (
        *("world_size", "num_total_batches", "micro_batch_size", "local_batch_size"),
        *("batch_size", "local_mini_batch_size", "mini_batch_size"),
    )

    learning_rate: float = option(3e-6, "The peak learning rate.")
    max_grad_norm: float = option(0.0, "Clip the gradient to this norm, unless it is 0.")
    temperature: float = option(0.7, "The temperature at which tokens are drawn and scored.")
    total_episodes: int | None = option(None, "Completions to train on in all. By default, from `num_train_epochs`.")
    response_length: int = option(53, "Most tokens in a completion.")
    stop_token: str | None = option("eos", "With `eos`, any EOS token ends a completion. With None, none does.")
    stop_token_id: int | None = option(None, "The one token that ends a completion, in place of `stop_token`.")
    missing_eos_penalty: float | None = option(None, "Taken off the reward of a completion that has no EOS.")

    num_ppo_epochs: int = option(4, "Passes over each batch of completions.")
    num_mini_batches: int = option(1, "Updates of the weights in each pass.")
    cliprange: float = option(0.2, "How far from 1 the importance ratio is clipped.")
    cliprange_value: float = option(0.2, "How far from its old value a value is clipped.")
    vf_coef: float = option(0.1, "The weight of the value loss.")
    gamma: float = option(1.0, "The discount for each token.")
    lam: float = option(0.95, "The lambda of generalised advantage estimation.")
    whiten_rewards: bool = option(False, "Scale each batch's token rewards to unit variance.")

    kl_coef: float = option(0.05, "The weight of the KL divergence that is taken off rewards, or its first value.")
    kl_estimator: str = option("k1", "The estimator of the divergence.", choices=("k1", "k3"))
    kl_target: float | None = option(None, "Adapt the weight to keep a completion's divergence near this, in nats.")
    kl_horizon: int = option(10_000, "The number of completions over which the weight adapts.")

    sft_model_path: str | None = option(None, "On the command line, the model, in place of `model_name_or_path`.")
    reward_model_path: str | None = option(None, "On the command line, `reward_model`. The value model starts from it.")
    num_sample_generations: int = option(10, "If 0, no completions are printed.")
    local_rollout_forward_batch_size: int = option(64, "No effect: packs are sized to fit in memory.")
    model_adapter_name: str | None = refused("the adapter that is active trains. Choose it with `set_adapter`.")
    ref_adapter_name: str | None = refused("the reference is the model as it starts. For another, pass `ref_model`.")
