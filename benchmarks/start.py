"""A plain training script that ends as its first step begins. measure.py times it."""

import importlib
import json
import os
import sys

from datasets import Dataset
from transformers import TrainerCallback


class Stop(TrainerCallback):
    def on_step_begin(self, *_, **__):
        os._exit(0)


library, job = importlib.import_module(sys.argv[1]), json.loads(sys.argv[2])
config = getattr(library, f"{job['method']}Config")(**job["settings"])
trainer = getattr(library, f"{job['method']}Trainer")
trainer(job["model"], args=config, train_dataset=Dataset.from_list(job["rows"]), callbacks=[Stop()]).train()
