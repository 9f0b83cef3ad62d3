"""A run imports nothing that it does not use. Each import costs seconds, and can fail on some machines."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import pairs, write_jsonl

ROOT = Path(__file__).parents[2]
# torchao is not among them, since transformers imports that whenever it is installed.
UNUSED = {
    *("peft", "bitsandbytes", "liger_kernel", "deepspeed", "megatron", "fla"),
    *("datasets", "pyarrow.parquet", "pyarrow.dataset", "modelscope", "modelscope_hub", "jieba"),
    *("trl", "sentence_transformers", "tensorboard", "sacrebleu", "rouge_score", "pytest"),
    *("framework.benchmark", "framework.report", "framework.pipelines"),
}
PROGRAM = """
import sys
from framework.cli import main
assert main(["train", "job.json"]) == 0
assert "framework.doctor" not in sys.modules

# What the doctor's own process and a worker do, in one process.
from framework.doctor import runner
runner.run_checks = lambda checks: (check.run() for check in checks)
assert main(["doctor", "--only", "head", "objective"]) == 0
open("modules.txt", "w").write(" ".join(sys.modules))
"""


@pytest.mark.slow
def test_training_and_the_doctor_import_nothing_that_they_do_not_use(saved, monkeypatch):
    train = {"type": "dpo-trainer", "work_dir": "run", "logging": {"tensorboard": False}}
    dataset = {"train": write_jsonl("pairs.jsonl", pairs(4)), "val": write_jsonl("val.jsonl", pairs(2, seed=1))}
    Path("job.json").write_text(json.dumps({"model": {"name_or_path": saved()}, "dataset": dataset, "train": train}))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
    imported = set(Path("modules.txt").read_text().split())
    assert "framework.trainers" in imported
    assert imported & UNUSED == set()
