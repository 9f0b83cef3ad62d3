from dataclasses import replace

from framework.trainers.builder import TRAINERS
from framework.trainers.sft import SftTrainer


@TRAINERS.register_module(module_name="nlp-gpt3-trainer")
class Gpt3Trainer(SftTrainer):
    """SFT as ModelScope's GPT-3 trainer does it: `src_txt` alone is trained whole, and a `tgt_txt` is generated."""

    objective = replace(SftTrainer.objective, rows="gpt3", metrics=("ppl", "text-gen-metric"))
