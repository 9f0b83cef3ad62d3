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
TRAIN = """
from framework.cli import main
assert main(["train", "job.json"]) == 0
assert "framework.doctor" not in sys.modules
"""
# What the command's own process and a worker do, in one process.
DOCTOR = """
from framework.cli import main
from framework.doctor import runner
runner.run_checks = lambda checks: (check.run() for check in checks)
assert main(["doctor", "--only", "head", "objective"]) == 0
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", [TRAIN, DOCTOR], ids=["train", "doctor"])
def test_a_fresh_process_imports_nothing_that_it_does_not_use(program, saved, monkeypatch):
    train = {"type": "dpo-trainer", "work_dir": "run", "logging": {"tensorboard": False}}
    dataset = {"train": write_jsonl("pairs.jsonl", pairs(4)), "val": write_jsonl("val.jsonl", pairs(2, seed=1))}
    Path("job.json").write_text(json.dumps({"model": {"name_or_path": saved()}, "dataset": dataset, "train": train}))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    code = f"import sys{program}open('modules.txt', 'w').write(' '.join(sys.modules))"
    subprocess.run([sys.executable, "-c", code], check=True)
    imported = set(Path("modules.txt").read_text().split())
    assert "framework.trainers" in imported
    assert imported & UNUSED == set()
