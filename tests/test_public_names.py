"""The public names exist with their arguments, and the manual's reference shows these and no others."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import framework
from framework import METRICS, REWARDS, Config
from framework.metrics import Metric
from framework.trainers import EpochBasedTrainer
from tests.support.runs import chats

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/reference/python.md").read_text()

# The names in each package, and the members of each class. Removing one breaks users' code.
PUBLIC = {
    "framework": """
        build_trainer pipeline Config UserError HOOKS LAYOUTS LR_SCHEDULERS METRICS MODELS OPTIMIZERS PARALLEL
        PIPELINES REWARDS TOOLS TRAINERS build_from_cfg ENVIRONMENTS EnvironmentFault
    """,
    "framework.LOSSES": "register_module",
    "framework.Registry": "register_module",
    "framework.config": "Secret",
    "framework.core": "DataError",
    "framework.data": "Document Texts Rows RowError read_messages read_number read_text",
    "framework.data.Batch": "examples label_counts",
    "framework.data.Dialogue": "first_answer desirable images",
    "framework.data.Example": "extras place sequences columns prompt",
    "framework.data.Layout": "fields read",
    "framework.data.TokenSequence": "input_ids trained",
    "framework.engine": "Request Sampling GenerationSettings",
    "framework.engine.Step": "totals couples_rows",
    "framework.engine.Engine": "forward generate sample",
    "framework.engine.Sample": "tokens entropy",
    "framework.hooks.Hook": """
        after_init before_run after_run before_train_epoch after_train_epoch before_train_iter after_train_iter
        before_val after_val before_val_epoch after_val_epoch before_val_iter after_val_iter state_dict
        load_state_dict
    """,
    "framework.hooks.Priority": "HIGHEST LOWEST",
    "framework.losses": "LossOutput",
    "framework.losses.Loss": "couples_rows uses_reference",
    "framework.losses.LikelihoodLoss": "per_token",
    "framework.losses.PreferenceLoss": "per_pair beta",
    "framework.losses.UnpairedLoss": "per_row",
    "framework.losses.EmbeddingLoss": "at_size",
    "framework.losses.PairedLoss": "of_cosines",
    "framework.losses.AnswerScores": "logps log_ratios",
    "framework.losses.Totals": "rows labels",
    "framework.ops": "Vectors FusedLinearKTOLoss FusedLinearKTOFunction fused_linear_kto",
    "framework.metrics.Metric": "add evaluate merge needs_text",
    "framework.models": "EmbeddingSource base_model_of choose_packing export_model",
    "framework.models.CausalLMSource": "load_model load_tokenizer complete save",
    "framework.models.Head": "attach output_count indices hidden_states outputs",
    "framework.models.ModelOutput": "values",
    "framework.models.PackedModel": "head",
    "framework.objectives": "Defaults",
    "framework.objectives.Objective": """
        layouts loss_family defaults criterion runtime extra_fields metric_input values_key samples_rows
        prepare_dataset check_training_data pack prepare_step loss eval_outputs totals scores longest_sequence cfg
        extra_keys tokenized
    """,
    "framework.parallel.Strategy": "forward_backward clip_gradients update",
    "framework.parallel.DistributedDataParallel": "engine",
    "framework.pipelines": """
        TextClassificationPipeline
        register_with_modelscope TextGenerationPipeline ChatPipeline SentenceEmbeddingPipeline TextRankingPipeline
        RewardPipeline
    """,
    "framework.pipelines.Pipeline": "preprocess forward",
    "framework.report": "write_report",
    "framework.trainers": """
        export_checkpoint DpoTrainer SftTrainer KtoTrainer GrpoTrainer DistillTrainer RewardTrainer RerankerTrainer
        ClassificationTrainer EmbeddingTrainer Gpt3Trainer
    """,
    "framework.trainers.EpochBasedTrainer": """
        objective_class train evaluate export stop rebuild_config build_model to_parallel train_step evaluation_step
        model is_main metric_values step train_outputs work_dir cfg extra_keys
    """,
}
NAMES = [f"{owner}.{name}" for owner, names in PUBLIC.items() for name in names.split()]

# The arguments that users' code passes by position, and after a star those that it passes by keyword.
ARGUMENTS = {
    "build_trainer": "name default_args",
    "pipeline": "task model pipeline_name",
    "build_from_cfg": "cfg registry group_key default_args",
    "Registry.register_module": "self group_key module_name",
    "data.Batch": "examples",
    "data.Dialogue": "messages * first_answer desirable",
    "engine.Engine.forward": "self rows",
    "engine.Engine.generate": "self prompts settings",
    "engine.Engine.sample": "self requests sampling",
    "engine.GenerationSettings": "max_new_tokens max_tokens",
    "engine.Request": "prompt limit seed",
    "engine.Sampling": "temperature top_p top_k",
    "engine.Step": "rows totals couples_rows",
    "losses.LossOutput": "loss metrics",
    "models.PackedModel": "model runtime packing head",
    "objectives.Defaults": "loss lr lora_lr metrics * global_batch_size max_epochs model",
    "trainers.EpochBasedTrainer.train": "self * overwrite",
}


def has_member(owner, name):
    """Return whether a package, a class or the class's instances have this attribute."""
    if hasattr(owner, name):
        return True
    for base in getattr(owner, "__mro__", ()):
        if base.__module__.startswith("framework"):
            is_assigned = re.search(rf"\bself\.{name}\b(: .+)? = ", inspect.getsource(base))
            if is_assigned or name in inspect.get_annotations(base):
                return True
    return False


def shown_on_the_page():
    """Return the arguments that the reference shows for each full name."""
    shown = {}
    for package, section in re.findall(r"^## `(.*?)`\n(.*?)(?=^## )", PAGE, re.MULTILINE | re.DOTALL):
        for row in re.findall(r"^\| `.*", section, re.MULTILINE):
            names, members = (re.findall(r"`(\w+)(?:\((.*?)\))?`", cell) for cell in row.split("|")[1:3])
            for name, arguments in names:
                shown[f"{package}.{name}"] = arguments
                shown |= {f"{package}.{name}.{member}": theirs for member, theirs in members}
    return shown


def test_every_public_name_exists():
    parts = [name.rpartition(".") for name in NAMES]
    assert [(owner, name) for owner, _, name in parts if not has_member(resolve_name(owner), name)] == []


@pytest.mark.parametrize("name", ARGUMENTS)
def test_it_takes_its_arguments(name):
    by_position, _, by_keyword = ARGUMENTS[name].partition("*")
    signature = inspect.signature(resolve_name(f"framework.{name}"))
    bound = signature.bind(*by_position.split(), **{keyword: keyword for keyword in by_keyword.split()})
    assert list(bound.arguments) == list(bound.arguments.values())


def test_the_reference_shows_the_public_names_and_no_others():
    shown = shown_on_the_page()
    assert [name for name in NAMES if name not in shown] == []
    # These share a row, and so its members, with a name that is listed.
    alike = re.compile(r"framework\.([A-Z_]+\.register_module|models\.EmbeddingSource\.\w+)")
    assert [name for name in shown if name not in [*NAMES, *PUBLIC] and not alike.fullmatch(name)] == []


def test_the_reference_shows_real_arguments():
    for name, arguments in shown_on_the_page().items():
        if arguments:
            parameters = inspect.signature(resolve_name(name)).parameters
            assert [one for one in parameters if one in arguments.split(", ")] == arguments.split(", "), name


def test_every_trainer_takes_the_arguments_in_the_reference(make):
    table = PAGE.split("## Trainers")[1].split("## Registries")[0]
    listed = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))))
    named = set(inspect.signature(EpochBasedTrainer).parameters) - {"settings"}
    settings = {"max_epochs": 2, "train_iters_per_epoch": 1, "device": "cpu", "model_revision": "main"}
    settings |= dict.fromkeys(["trust_remote_code", "use_fp16", "compile"], False)
    assert listed == named | set(settings)
    assert make("sft", chats(2), **settings).cfg.train.max_epochs == 2
    for name in PUBLIC["framework.trainers"].split():
        if name.endswith("Trainer"):
            assert inspect.signature(getattr(framework.trainers, name)) == inspect.signature(EpochBasedTrainer)


def test_cfg_modify_fn_gets_a_config_with_attributes(make):
    def modify(cfg):
        assert isinstance(cfg, Config)
        cfg.train.optimizer = {"lr": 0.5}
        cfg.preprocessor.max_length = 999

    cfg = make("sft", chats(2), cfg_modify_fn=modify).cfg
    assert cfg.train.optimizer.lr == 0.5
    assert cfg.preprocessor.max_length == 999


def test_a_metric_gets_the_keys_in_the_reference(make):
    @METRICS.register_module(module_name="keys")
    class Keys(Metric):
        needs_text = True

        def add(self, outputs, inputs):
            self.keys = list(outputs)

        def evaluate(self):
            return dict.fromkeys(self.keys, 0.0)

    options = {"evaluation.metrics": ["keys"], "evaluation.generation.max_new_tokens": 1}
    results = make("sft", chats(2), options, eval_dataset=chats(2)).evaluate()
    for key in ("logps", "lengths", "token_logps", "preds", "tgts"):
        assert key in results
        assert f"`{key}`" in PAGE


@pytest.mark.parametrize("scores_each_alone", [False, True])
def test_a_reward_function_gets_its_arguments(scores_each_alone, make):
    def reward(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, city):
        assert (trainer_state.global_step, trainer_state.epoch, trainer_state.max_steps) == (0, 0, 1)
        log_metric("seen", 1.0)
        return [float(name == "Oslo") for name in city]

    reward.scores_each_alone = scores_each_alone
    REWARDS.register_module(module_name="city", module_cls=reward)
    rollout = {"num_generations": 2, "max_new_tokens": 1, "patience": None}
    options = {"train.rewards": ["city"], "train.rollout": rollout, "train.export": False}
    trainer = make("grpo", [{"prompt": "Where?", "city": "Oslo"}], options)
    trainer.train()
    assert trainer.train_outputs["reward"] == 1
    assert ("seen" in trainer.train_outputs) != scores_each_alone


def test_the_environment_variables_are_those_in_the_reference():
    code = " ".join(path.read_text() for path in (ROOT / "framework").rglob("*.py"))
    for text in (code, (ROOT / "docs/reference/commands.md").read_text()):
        assert set(re.findall(r"ESPALIER_(\w+)", text)) == {"CACHE", "COLLECTIVE_TIMEOUT", "HUB", "SILENCE_TIMEOUT"}


def test_the_scripts_that_the_manual_runs_exist():
    commands = ["train", "eval", "preview", "export", "infer", "report", "doctor", "benchmark"]
    for name in [*commands, "sweep_models", "generate_schema"]:
        assert (ROOT / "tools" / f"{name}.py").is_file()
