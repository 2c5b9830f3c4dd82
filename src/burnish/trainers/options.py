"""Each option that Burnish adds to `transformers.TrainingArguments`, declared once.

This module imports nothing heavy, so that the command line can describe the options at once.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.declare import SWITCH, check, option

REFUSED = "Refused: "


def refused(reason: str, default: Any = None, **argparse_options: Any) -> Any:
    """An option of TRL's that can only be off, or at its default."""
    return option(default, REFUSED + reason, **argparse_options)


@dataclass
class TrainerOptions:
    derived: ClassVar[tuple[str, ...]] = ()  # options of TRL's that follow from the others

    logging_steps: float = option(
        10, "Log every this many steps, or this share of all steps if below 1. By default, a shorter run logs each."
    )
    logging_nan_inf_filter: bool = option(False, "Hide non-finite losses from the log.")
    bf16: bool | None = option(None, "Compute in bfloat16. By default, on GPUs that support it.", **SWITCH)
    gradient_checkpointing: bool | None = option(
        None, "Recompute activations to save memory. By default, only for packs that would not fit.", **SWITCH
    )
    torch_compile: bool | None = option(
        None, "Compile the decoder layers. By default, in runs that are long enough to repay the time.", **SWITCH
    )
    max_tokens_per_pack: int | None = option(
        None, "Most tokens in one forward pass. By default, set from free memory. Never changes the result."
    )

    model_init_kwargs: dict[str, Any] | str | None = option(
        None, "Arguments for `from_pretrained`, used when the model is given by name."
    )
    trust_remote_code: bool = option(False, "Allow a model or tokenizer to run code of its own when loading.")
    router_aux_loss_coef: float | None = option(
        None, "Weight of a mixture-of-experts model's load-balancing loss. By default, that in its config."
    )

    dataset_num_proc: int | None = option(None, "Number of processes that prepare the dataset.")
    pad_token: str | None = option(None, "The padding token. By default, the tokenizer's, or else its EOS.")
    pad_to_multiple_of: int | str | None = option(None, "Pad the batches that metrics see to a multiple of this.")


@dataclass
class OfflineOptions(TrainerOptions):
    max_length: int | None = option(None, "Cut rows to this many tokens. By default, nothing is cut.")
    truncation_mode: str = option("keep_start", "Which end `max_length` keeps.", choices=("keep_start", "keep_end"))
    padding_free: bool = option(False, "No effect: padding is never computed.")
    activation_offloading: bool = option(False, "No effect: packs are sized to fit in memory.")


@dataclass
class ReferenceSyncOptions:
    sync_ref_model: bool = option(False, "Move the reference towards the model during training (TR-DPO).")
    ref_model_mixup_alpha: float = option(0.6, "How far each sync moves the reference, from 0 to 1.")
    ref_model_sync_steps: int = option(512, "Steps between syncs of the reference.")

    def check_reference_sync(self) -> None:
        check(0 <= self.ref_model_mixup_alpha <= 1, "`ref_model_mixup_alpha` must be from 0 to 1.")
        check(self.ref_model_sync_steps > 0, "`ref_model_sync_steps` must be positive.")


@dataclass
class VocabularyOptions:
    chat_template_path: str | None = option(
        None, "A Jinja file, or a tokenizer whose chat template and special tokens replace the model's."
    )
    eos_token: str | None = option(None, "The token that ends a text. By default, the tokenizer's.")


@dataclass
class SFTOptions(VocabularyOptions, OfflineOptions):
    learning_rate: float = option(2e-5, "The peak learning rate.")
    loss_type: str = option(
        "nll", "Negative log-likelihood, or dynamic fine-tuning.", choices=("nll", "dft", "chunked_nll")
    )
    completion_only_loss: bool | None = option(
        None, "Train only on the completion of prompt-completion rows, as is the default.", **SWITCH
    )
    assistant_only_loss: bool = option(False, "Train only on the assistant's messages.")

    dataset_text_field: str = option("text", "The column that holds plain text.")
    dataset_kwargs: dict[str, Any] | str | None = option(
        None, 'With {"skip_prepare_dataset": true}, rows go to the collator as they are.'
    )
    shuffle_dataset: bool = option(False, "Shuffle the dataset once while preparing it.")
    packing: bool = option(False, "Join rows into blocks of `max_length` tokens (1024 if unset), counted as rows.")
    packing_strategy: str = option(
        "bfd",
        "Best fit; best fit that splits long rows; or one stream cut into blocks, in which rows see each other.",
        choices=("bfd", "bfd_split", "wrapped"),
    )
    eval_packing: bool | None = option(None, "Pack the evaluation data. By default, as `packing`.", **SWITCH)


@dataclass
class FeedbackOptions(OfflineOptions):
    learning_rate: float = option(1e-6, "The peak learning rate.")
    disable_dropout: bool = option(True, "Turn off dropout in the model.")


@dataclass
class ReferenceOptions(ReferenceSyncOptions, FeedbackOptions):
    beta: float = option(0.1, "How strongly the model is held to the reference.")
    precompute_ref_log_probs: bool = option(False, "Score the dataset with the reference once, before training.")
    precompute_ref_batch_size: int | None = option(None, "Rows that are scored together when precomputing.")


@dataclass
class DPOOptions(ReferenceOptions):
    loss_type: list[str] = option(
        ["sigmoid"],
        "One or more of sigmoid, sigmoid_norm, hinge, ipo, discopop, exo_pair, robust, udpo, nca_pair, bco_pair, "
        "sppo_hard, apo_zero, apo_down, aot, aot_unpaired and sft.",
    )
    loss_weights: list[float] | None = option(None, "The weight of each loss in `loss_type`. By default, 1.")
    label_smoothing: float = option(0.0, "The share of flipped labels, for exo_pair, robust, udpo and the aot losses.")
    ld_alpha: float | None = option(None, "From 0 to 1: the weight of tokens past the end of the shorter answer.")
    f_divergence_type: str = option(
        "reverse_kl",
        "The divergence from the reference.",
        choices=("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"),
    )
    f_alpha_divergence_coef: float = option(0.5, "The alpha of `alpha_divergence`.")
    use_weighting: bool = option(False, "Weight each pair by how likely the model finds it (WPO).")
    discopop_tau: float = option(0.05, "The temperature of the discopop loss.")


@dataclass
class KTOOptions(ReferenceOptions):
    train_sampling_strategy: str = option("sequential", "The kto loss needs rows in order. They are shuffled once.")
    loss_type: str = option(
        "kto",
        "The baseline is the reward of mismatched answers, 0, or the mean reward so far.",
        choices=("kto", "apo_zero_unpaired", "bco"),
    )
    desirable_weight: float = option(1.0, "The weight of answers that are labelled good.")
    undesirable_weight: float = option(1.0, "The weight of the others.")


@dataclass
class SampledEvaluationOptions:
    generate_during_eval: bool = option(False, "At each evaluation, log completions of one batch of its prompts.")
    max_completion_length: int | None = option(None, "Most tokens in those completions. By default, 128.")
    is_encoder_decoder: bool | None = refused("only causal language models can be trained.", **SWITCH)


@dataclass
class BCOOptions(SampledEvaluationOptions, KTOOptions):
    learning_rate: float = option(5e-7, "The peak learning rate.")
    train_sampling_strategy: str = option("sequential", "Rows are read in order, unless it is `random`.")
    loss_type: str = option("bco", "The baseline is the mean reward so far.", choices=("bco",))
    prompt_sample_size: int = option(1024, "With `embedding_func`, the prompts of each label that fit the classifier.")
    min_density_ratio: float = option(0.5, "With `embedding_func`, the lowest weight of a bad answer.")
    max_density_ratio: float = option(10.0, "The highest.")


@dataclass
class ORPOOptions(SampledEvaluationOptions, FeedbackOptions):
    padding_value: int | None = option(None, "No effect: padding is never computed.")
    beta: float = option(0.1, "The weight of the odds ratio beside the language-modelling loss.")


@dataclass
class CPOOptions(SampledEvaluationOptions, FeedbackOptions):
    beta: float = option(0.1, "The scale of the rewards.")
    loss_type: str = option(
        "sigmoid",
        "The loss. The last is simpo with a `cpo_alpha` of 0.",
        choices=("sigmoid", "hinge", "ipo", "simpo", "alphapo"),
    )
    label_smoothing: float = option(0.0, "The share of flipped labels, for sigmoid and simpo.")
    cpo_alpha: float = option(1.0, "The weight of the language-modelling loss on chosen answers.")
    simpo_gamma: float = option(0.5, "The margin of simpo.")
    alpha: float = option(0.0, "Unless it is 0, an answer of probability p scores `(1 - p**-alpha) / alpha`.")


@dataclass
class RewardOptions(VocabularyOptions, FeedbackOptions):
    learning_rate: float = option(1e-4, "The peak learning rate.")
    max_length: int | None = option(None, "Leave out pairs with a text of more tokens than this.")
    center_rewards_coefficient: float | None = option(None, "The weight of a penalty that centres rewards on 0.")


@dataclass
class PRMOptions(FeedbackOptions):
    learning_rate: float = option(1e-5, "The peak learning rate.")
    step_separator: str = option("\n", "What follows each step.")
    max_completion_length: int | None = option(None, "Cut the steps to this many tokens in all.")
    train_on_last_step_only: bool = option(False, "Train only on the last step's label.")
