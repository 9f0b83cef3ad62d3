"""The limits of online runs: the room for a completion, the teacher's template, and the stop of a run that is stuck."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from framework import ENVIRONMENTS, REWARDS, build_trainer
from framework.config import Rollout
from framework.core import ConfigError, DataError, TrainingError
from framework.core.console import recorded_warnings
from framework.rl.signal_hook import SignalHook
from tests.support import online, tiny
from tests.support.rows import TEMPLATES
from tests.support.runs import logged

QWEN3 = {"preprocessor.chat_template": str(TEMPLATES / "qwen3.jinja")}
RIVER = [{"prompt": "Name a river in France."}]

# The lines and the metrics of a step of one group.
ALIKE = [("a", False, 0.0), ("b", False, 0.0)], {"reward_std": 0.0, "truncated_share": 0.0, "grad_norm": 0.0}
RANKED = [("a", False, 1.0), ("b", True, -1.0)], {"reward_std": 0.7, "truncated_share": 0.5, "grad_norm": 1.0}
CUT_OFF = [("a", True, 1.0), ("b", True, -1.0)], {"reward_std": 0.7, "truncated_share": 1.0, "grad_norm": 1.0}
ALL_MASKED = CUT_OFF[0], CUT_OFF[1] | {"grad_norm": 0.0}
IN_THOUGHT = [("", True, 1.0), ("", True, -1.0)], CUT_OFF[1]
OUT_OF_TURNS = [("", True, 1.0, [{}, {}]), ("", True, -1.0, [{}, {}])], CUT_OFF[1]
ONLY_KL = ALIKE[0], {"reward_std": 0.5, "truncated_share": 0.0, "grad_norm": 1e-9}


def play(steps, patience=3, **settings):
    """Take these steps, with a resume before each. Return how many were taken, and the error."""
    cfg = SimpleNamespace(train=SimpleNamespace(rollout=Rollout(patience=patience, **settings)))
    trainer = SimpleNamespace(cfg=cfg, folder=SimpleNamespace(path=Path("run")), step=0)
    lines = []
    hook = SignalHook(lambda: lines)
    try:
        for group, trainer.train_outputs in steps:
            state = json.dumps(hook.state_dict())
            hook = SignalHook(lambda: lines)
            hook.load_state_dict(json.loads(state))
            hook.before_train_iter(trainer)
            lines[:] = [
                dict(zip(("completion", "truncated", "advantage", "turns"), line, strict=False)) for line in group
            ]
            trainer.step += 1
            hook.after_train_iter(trainer)
        with ExitStack() as trainer.cleanup:
            hook.before_run(trainer)
    except TrainingError as error:
        return trainer.step, str(error)
    return trainer.step, None


@pytest.mark.parametrize(
    ("steps", "taken", "cause"),
    [
        ([ALIKE] * 9, 3, "higher reward than another"),
        ([ALIKE] * 2, 2, "higher reward than another"),
        ([ONLY_KL] * 9, 3, "higher reward than another"),
        ([CUT_OFF] * 9, 3, "every completion was truncated"),
        ([CUT_OFF], 1, "every completion was truncated"),
    ],
)
def test_a_run_that_cannot_learn_stops_and_says_why(steps, taken, cause):
    step, error = play(steps)
    assert step == taken
    assert cause in error
    assert play(steps, patience=None) == (len(steps), None)


@pytest.mark.parametrize("steps", [[ALIKE, ALIKE, RANKED, *[ALIKE] * 9], [RANKED, *[CUT_OFF] * 9], [OUT_OF_TURNS] * 9])
def test_a_run_that_has_learnt_goes_on(steps):
    assert play(steps) == (len(steps), None)


def test_a_short_limit_may_cut_off_every_completion_if_their_answers_are_still_ranked(capsys):
    assert play([CUT_OFF] * 9, max_new_tokens=16) == (9, None)
    assert "every completion was truncated" in capsys.readouterr().err
    for step in (ALL_MASKED, IN_THOUGHT):
        assert "was truncated, and no answer that is trained" in play([step], max_new_tokens=16)[1]


@pytest.mark.slow
def test_a_run_without_a_signal_is_saved_and_not_exported_until_it_has_had_one(make):
    @REWARDS.register_module(module_name="late")
    def late(completions, trainer_state):
        return [float(trainer_state.global_step == 2 and number % 2) for number in range(len(completions))]

    options = {"train.rewards": "late", "train.rollout": online.ROLLOUT, "train.dataloader.global_batch_size": 2}

    def trainer(steps, patience):
        changing = {"train.max_iters": steps, "train.rollout.patience": patience}
        return make("grpo", online.prompts(2), options | changing, work_dir="run")

    for steps, taken in ((1, [1]), (1, [1]), (4, [1, 2])):
        with pytest.raises(TrainingError, match=r"(?s)cannot learn.*train\.rollout\.patience"):
            (stopped := trainer(steps, 2)).train()
        assert logged(stopped, "step") == taken
        assert not Path("run/output").exists()
    (finished := trainer(4, None)).train()
    assert logged(finished, "no_signal_share") == [1, 1, 0, 1]
    assert Path("run/output/model.safetensors").exists()


@pytest.mark.parametrize(
    ("kind", "options", "limit"),
    [
        ("grpo", {}, 512),
        ("grpo", QWEN3, 4096),
        ("grpo", QWEN3 | {"preprocessor.chat_template_kwargs": {"enable_thinking": False}}, 512),
        ("grpo", QWEN3 | {"train.rollout.max_new_tokens": 512}, 512),
        ("distill", QWEN3, 4096),
    ],
)
def test_a_model_that_reasons_gets_room_for_that(kind, options, limit, make, saved):
    """The model has 8,192 positions, of which half are left for the prompt."""
    own = {"train.rewards": online.REWARD} if kind == "grpo" else {"teacher": saved(), "train.on_policy": 1}
    assert make(kind, RIVER, options | own).cfg.train.rollout.max_new_tokens == limit


@pytest.mark.parametrize(
    ("options", "limit"), [({}, 256), (QWEN3, 4096), (QWEN3 | {"evaluation.generation.max_new_tokens": 9}, 9)]
)
def test_a_model_that_reasons_gets_room_for_that_in_evaluation(options, limit, make):
    rows = [RIVER[0] | {"completion": "The Loire."}]
    trainer = make("sft", rows, options | {"evaluation.metrics": ["text-gen-metric"]})
    assert trainer.cfg.evaluation.generation.max_new_tokens == limit


def test_a_released_run_keeps_its_limits_where_its_config_has_no_section_for_them():
    fixtures = Path(__file__).parents[1] / "checkpoint"
    shutil.copytree(fixtures / "format_1" / "model", "model")
    shutil.copytree(fixtures / "identity_grpo", ".", dirs_exist_ok=True)
    job = json.loads(Path("job.json").read_text())
    del job["train"]["rollout"]
    cfg = build_trainer(default_args={"cfg_file": job}).cfg
    assert (cfg.train.rollout.max_new_tokens, cfg.train.rollout.patience, cfg.dataset.rules) == (6, None, 1)


def test_distillation_refuses_a_prompt_whose_passage_would_be_left_out(make, saved):
    row = {"prompt": "When did it open?", "passage": "The mill at Tarn opened in 1871."}
    with pytest.raises(DataError, match="field 'passage' holds text"):
        make("distill", [row], {"teacher": saved(), "train.on_policy": 1})


def test_a_solution_that_no_answer_can_earn_makes_a_bad_row(make):
    rows = [{"prompt": "6 times 7?", "solution": "42"}, {"prompt": "6 times 8?", "solution": ""}]
    with pytest.raises(DataError, match="row 2: the reward 'exact-match' cannot use the solution"):
        make("grpo", rows, {"train.rewards": "exact-match"})
    counts = make("grpo", rows, {"train.rewards": "exact-match", "dataset.on_bad_row": "skip"}).data.counts.train
    assert (counts.used, counts.left_out) == (1, {"malformed": 1})


@pytest.mark.parametrize(
    ("template", "rows", "share"),
    [
        (None, RIVER, 1),
        (None, [RIVER[0] | {"completion": "The Loire."}], 0),
        (tiny.CHATML.replace("<|im_end|>", "</s>"), RIVER, 1),
    ],
)
def test_the_teacher_reads_its_own_template_or_the_run_is_refused(template, rows, share, make, saved, no_weights):
    shutil.copytree(saved(), "student", ignore=shutil.ignore_patterns("*.jinja"))
    tiny.tokenizer(template, eos="</s>").save_pretrained("student")
    options = {"model.name_or_path": "student", "teacher": saved(), "train.on_policy": share}
    with pytest.raises(ConfigError, match="with the teacher's template") as refusal:
        make("distill", rows, options).train()
    key, value = str(refusal.value).split()[-1].split("=")
    (trainer := make("distill", rows, options | {key: value})).report()
    prompt = tiny.tokenizer().decode(trainer.data.train.examples[0].sequences[0].input_ids)
    assert prompt.startswith("<|im_start|>user\nName a river in France.<|im_end|>\n<|im_start|>assistant\n")


def test_the_rows_that_are_made_for_an_environment_draw_no_warning(make, monkeypatch):
    class Riddle:
        def reset(self):
            return "A riddle"

        def get_reward(self):
            return 1.0

    monkeypatch.setattr("framework.objectives.prompt_reader.GENERATED_ROWS", 4)
    with recorded_warnings() as warnings:
        rollout = {"environment": Riddle, "max_new_tokens": 1, "patience": None}
        make("grpo", None, {"train.rollout": rollout, "train.max_iters": 1, "train.export.enabled": False}).train()
    assert [warning for warning in warnings if "seed" in warning] == []


def test_an_environment_without_rows_gets_a_seed_for_each_task(make, monkeypatch):
    @ENVIRONMENTS.register_module(module_name="riddles")
    class Riddles:
        def reset(self, seed):
            return f"Riddle {seed}"

        def get_reward(self):
            return 1.0

    monkeypatch.setattr("framework.objectives.prompt_reader.GENERATED_ROWS", 4)
    data = make("grpo", None, {"train.rollout.environment": "riddles", "dataset.val_ratio": 0.25}).data
    assert [row.extras["columns"] for row in data.rows.examples] == [{"seed": seed} for seed in range(4)]
    assert (len(data.train.examples), data.val_row_count) == (3, 1)
