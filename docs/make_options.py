"""Write options.md from the options' declarations. A test fails when it is out of date."""

from pathlib import Path

from burnish.cli.arguments import AgentArguments, ChatArguments, DataArguments, JudgeArguments, ModelConfig
from burnish.cli.control import option_table
from burnish.cli.flags import described
from burnish.cluster.options import ClusterOptions, ExploringOptions
from burnish.curate import options as curation
from burnish.experience.options import GatewayOptions
from burnish.skills.options import LessonOptions, ServerOptions, SimulatorOptions
from burnish.trainers.online.distillation_options import DistillationOptions, GKDOptions
from burnish.trainers.online.options import (
    GroupOptions,
    GRPOOptions,
    OnlineDPOOptions,
    OnlineOptions,
    PPOOptions,
    RLOOOptions,
)
from burnish.trainers.options import (
    BCOOptions,
    CPOOptions,
    DPOOptions,
    FeedbackOptions,
    KTOOptions,
    OfflineOptions,
    ORPOOptions,
    PRMOptions,
    ReferenceOptions,
    RewardOptions,
    SFTOptions,
    TrainerOptions,
)

INTRODUCTION = """\
# Options

Each config takes the options below and all those of `transformers.TrainingArguments`.
Each is also a flag and a YAML key of the trainer's command.
"""

# A section lists what its class adds to, or changes in, the one after it.
SECTIONS = {
    "All trainers": (TrainerOptions, None),
    "Trainers on a fixed dataset": (OfflineOptions, TrainerOptions),
    "SFT": (SFTOptions, OfflineOptions),
    "DPO, KTO, BCO, ORPO, CPO and reward models": (FeedbackOptions, OfflineOptions),
    "DPO, KTO and BCO": (ReferenceOptions, FeedbackOptions),
    "DPO": (DPOOptions, ReferenceOptions),
    "KTO": (KTOOptions, ReferenceOptions),
    "BCO, besides those of KTO": (BCOOptions, KTOOptions),
    "ORPO": (ORPOOptions, FeedbackOptions),
    "CPO": (CPOOptions, FeedbackOptions),
    "Reward": (RewardOptions, FeedbackOptions),
    "PRM": (PRMOptions, FeedbackOptions),
    "GRPO, RLOO, PPO, online DPO and distillation": (OnlineOptions, TrainerOptions),
    "GRPO and RLOO": (GroupOptions, OnlineOptions),
    "GRPO": (GRPOOptions, GroupOptions),
    "RLOO": (RLOOOptions, GroupOptions),
    "PPO": (PPOOptions, OnlineOptions),
    "Online DPO": (OnlineDPOOptions, OnlineOptions),
    "Distillation": (DistillationOptions, OnlineOptions),
    "GKD, besides those of SFT": (GKDOptions, SFTOptions),
    "Command line only: the model": (ModelConfig, None),
    "Command line only: the data": (DataArguments, None),
    "Command line only: rewards, and GRPO's tools": (AgentArguments, None),
    "Command line only: online DPO's judge": (JudgeArguments, AgentArguments),
    "`burnish run`": (ClusterOptions, None),
    "`burnish run` and `serve`: a stage that learns from episodes": (ExploringOptions, None),
    "`burnish serve`": (GatewayOptions, None),
    "`burnish chat`": (ChatArguments, None),
    "`burnish data`: inputs and outputs": (curation.FileOptions, None),
    "`burnish data clean`": (curation.CleanOptions, None),
    "`burnish data convert`": (curation.ConvertOptions, None),
    "`burnish data compare`": (curation.CompareOptions, None),
    "`burnish data select`": (curation.SelectOptions, None),
    "`burnish data score`, `synthesize` and `plan`": (curation.ModelOptions, None),
    "`burnish data score` and `synthesize`": (curation.RatingOptions, curation.ModelOptions),
    "`burnish data score`": (curation.ScoreOptions, curation.RatingOptions),
    "`burnish data synthesize`": (curation.SynthesizeOptions, curation.RatingOptions),
    "`burnish data plan`": (curation.PlanOptions, curation.ModelOptions),
    "Skills: a learned part, besides those of its algorithm": (LessonOptions, None),
    "Skills: `Simulator`": (SimulatorOptions, None),
    "`burnish sim serve`": (ServerOptions, None),
}


def render():
    text = INTRODUCTION
    for title, (own, inherited) in SECTIONS.items():
        options = [each for each in described(own) if not inherited or each not in described(inherited)]
        text += f"\n## {title}\n\n| Option | Default | Meaning |\n|---|---|---|\n"
        text += "".join(
            f"| `{name}` | `{str(default).encode('unicode_escape').decode()}` | {meaning} |\n"
            for name, default, meaning in options
        )
    text += "\n## `burnish control train`\n\n| Option | Default | Meaning |\n|---|---|---|\n"
    return text + "".join(
        f"| `{name}` | {shown} | {meaning} |\n" for name, (meaning, shown) in option_table("train").items()
    )


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(render(), encoding="utf-8")
