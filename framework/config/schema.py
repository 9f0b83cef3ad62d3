"""The config's keys, with their types, defaults and descriptions. `RunConfig` is the whole config.

Each dataclass is a section, and the docstring under a field is what editors show for that key. A field's type is that
of its value after the check, and `written_as` gives the forms that a config may use if those differ. A run resumes
only with the settings that it began with, except for the keys that are marked with `may_change_on_resume`.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from framework.config.checker import Count, Name, Positive, Share
from framework.config.checkpointing import Checkpointing, Period
from framework.config.data_sections import Dataset, Preprocessor
from framework.config.fields import FILLED_IN, Auto, Component, may_change_on_resume, written_as
from framework.config.frozen import as_json, is_kept_as_typed
from framework.config.lora import Lora
from framework.config.mapping import Config
from framework.config.optimizing import OptimizerSection, SchedulerSection
from framework.config.rollout import Rollout
from framework.config.signature import read_signature
from framework.core import Precision
from framework.core.secret import hidden

# The top-level keys that name a model. The first one is trained.
MODEL_ROLES = "model", "ref_model", "teacher"

_ONE_OR_A_LIST = written_as(list[Any] | Name | dict[str, Any] | None)
Device = Literal["auto", "cpu", "cuda", "npu"]
Quantization = Literal["nf4", "int8"]
Change = Literal[
    "code",
    "train.loss",
    "train.rewards",
    "train.precision",
    "model.config",
    "ref_model.config",
    "tokenizer",
    "optimizers",
]
Tracker = Literal["wandb", "mlflow", "swanlab"]
# These need a function, a metric or other scheduler objects, which a config cannot give.
SCHEDULERS_THAT_NEED_CODE = (
    "LRScheduler",
    "ChainedScheduler",
    "LambdaLR",
    "MultiplicativeLR",
    "ReduceLROnPlateau",
    "SequentialLR",
)
# Models and data are compared by their content, so their files may move. The last two keys only lift refusals.
_FREE_MODEL_KEYS = "name_or_path", "hub", "trust_remote_code", "ignore_tensors", "despite"


class ModelSection(Component):
    """The checked `model`. Every key but `type` is an argument of the source's class."""

    subsections: ClassVar = {"lora": Lora}


@dataclass(frozen=True)
class Dataloader:
    """How rows are grouped into steps and micro-batches."""

    global_batch_size: Annotated[int, written_as(Count | None)] = FILLED_IN
    """The rows per step over all processes. The default is the trainer's, and 64 in evaluation."""
    batch_size_per_gpu: Count | None = field(default=None, metadata=may_change_on_resume())
    """Another way to give the rows per step: this times the data-parallel ranks and `cumulative_iters`."""
    max_tokens: Count | Auto = field(default="auto", metadata=may_change_on_resume())
    """The tokens per micro-batch, which set the memory use and never the result. `auto` follows the free memory."""
    shuffle: bool = True
    """Whether the rows come in a new random order in each epoch."""


@dataclass(frozen=True)
class EvaluationDataloader(Dataloader):
    """How validation rows are batched. None of these keys changes the metrics."""

    shuffle: Literal[False] = False
    """Validation rows are never shuffled."""


@dataclass(frozen=True)
class AnyHook:
    """The keys that an item of `train.hooks` takes whatever its type."""

    priority: int | str | None = None
    """The hook's turn among the hooks, as a number or a name such as `HIGH`. Lower numbers are called first."""


@dataclass(frozen=True)
class Logging:
    """How training metrics are logged."""

    interval: Count = 1
    """The number of steps between log lines."""
    tensorboard: bool = True
    """Whether the metrics are written for TensorBoard too."""
    report_to: list[Tracker] | Tracker = field(default_factory=list)
    """The experiment trackers that get the metrics and the config. Each needs the extra of its name."""


@dataclass(frozen=True)
class Export:
    """How the trained model is written."""

    merge_lora: bool = True
    """Whether a LoRA adapter is merged into the exported weights."""
    dtype: Literal[Auto, Precision] = "auto"
    """The dtype of the exported weights. `auto` is that of the model that the run started from."""


@dataclass(frozen=True)
class RunExport(Export):
    """Whether and how a run writes the trained model."""

    enabled: bool = True
    """Whether a run writes `output/`. `train.export: false` is short for turning this off."""
    merge_into: Literal[Auto, "original", "quantized"] = "auto"
    """The weights that QLoRA's adapter is merged into. `auto` takes those with the lower loss on the run's rows."""


@dataclass(frozen=True)
class Train:
    """The settings of training."""

    type: Name = "trainer"
    """The registered trainer, such as `sft-trainer`, `dpo-trainer`, `kto-trainer` or `embedding-trainer`."""
    work_dir: Name = field(default="work_dir", metadata=may_change_on_resume())
    """The folder for the run's log, checkpoints and output. A run that is found there is resumed."""
    resume_from: Name | None = field(default=None, metadata=may_change_on_resume())
    """A checkpoint of another run, from which a new work folder goes on under this config."""
    resume_despite: list[Change] | Change = field(default_factory=list, metadata=may_change_on_resume())
    """The kinds of change that are meant, and so do not keep a run from resuming."""
    max_epochs: Count | Positive | None = field(default=None, metadata=may_change_on_resume())
    """The number of epochs, which may be a fraction. Without this key and `max_iters`, a run has one epoch."""
    max_iters: Count | None = field(default=None, metadata=may_change_on_resume())
    """The number of optimizer steps. With `max_epochs` too, the earlier of the two ends the run."""
    train_iters_per_epoch: Count | None = None
    """Ends each epoch after this many steps."""
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 42
    """Decides the order of rows, dropout, new adapters and the held-out rows."""
    precision: Literal[Auto, Precision] = "auto"
    """The dtype of the computation. `auto` is bf16 where the hardware has it, else fp16 on a GPU and fp32 on a CPU."""
    activation_checkpointing: bool | Auto = field(default="auto", metadata=may_change_on_resume())
    """Whether activations are recomputed in the backward pass. `auto` follows an estimate of the memory."""
    activation_offload: bool | Auto = field(default="auto", metadata=may_change_on_resume())
    """Whether activation checkpoints wait in host memory. With `auto`, those of rows that would not fit do."""
    compile: bool | Auto = field(default="auto", metadata=may_change_on_resume())
    """Whether the decoder layers are compiled with `torch.compile`. `auto` compiles a run that is long enough."""
    loss: Component = FILLED_IN
    """The loss and its options. The default is the trainer's."""
    rewards: Annotated[tuple[Component, ...] | None, _ONE_OR_A_LIST] = None
    """The reward functions of `grpo-trainer`, each as a name or as `{type, weight, name, ...}`."""
    rollout: Rollout | None = None
    """How `grpo-trainer` and `distill-trainer` sample."""
    on_policy: Share = 0.0
    """The share of its rows that `distill-trainer` lets the student answer itself."""
    teacher_top_k: Count | None = None
    """Stores this many of the teacher's likeliest tokens before training, so that no teacher stays in memory."""
    router_loss_coefficient: Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)] = 0.0
    """The weight of the load-balancing loss of a mixture of experts. With 0, there is none."""
    dataloader: Dataloader = field(default_factory=Dataloader)
    """The sizes of a step and of its micro-batches."""
    optimizer: OptimizerSection = field(
        default=FILLED_IN, metadata=may_change_on_resume("fused", "foreach", "options.cumulative_iters")
    )
    """A `torch.optim` class or `AdamW8bit`, with its arguments. The default is AdamW, at the trainer's rate."""
    lr_scheduler: SchedulerSection = FILLED_IN
    """`constant`, `linear`, `cosine`, `wsd`, or a torch scheduler with its arguments. The default is `linear`."""
    checkpoint: Checkpointing = field(default_factory=Checkpointing, metadata=may_change_on_resume())
    """When checkpoints are saved, and whether the best model is kept. `false` saves no checkpoint."""
    logging: Logging = field(default_factory=Logging, metadata=may_change_on_resume())
    """How often metrics are logged, and who else gets them."""
    export: RunExport = field(default_factory=RunExport, metadata=may_change_on_resume())
    """How the trained model is written to `output/`."""
    hooks: Annotated[tuple[Component, ...], written_as(list[Any])] = field(default=(), metadata=may_change_on_resume())
    """Further hooks, each as `{type, priority, ...}`: `EarlyStopHook`, or a plug-in's."""


@dataclass(frozen=True)
class Generation:
    """How answers are generated for the metrics that compare text."""

    max_new_tokens: Count = 256
    """The most tokens in a generated answer."""


@dataclass(frozen=True)
class Evaluation:
    """The settings of evaluation."""

    metrics: Annotated[tuple[Component, ...], _ONE_OR_A_LIST] = FILLED_IN
    """The metrics and rewards, each as a name or as `{type, ...}`. The default depends on the trainer and the loss."""
    period: Period = field(default_factory=Period)
    """How often the model is evaluated. The last step is always evaluated."""
    at_start: bool | Auto = "auto"
    """Whether the untrained model is evaluated. With `auto` only the summary and curves get the result, not hooks."""
    generation: Generation | None = None
    """Generates answers for the validation rows. It is on by default if a metric needs text."""
    dataloader: EvaluationDataloader = field(default_factory=EvaluationDataloader)
    """The sizes of evaluation's batches. A `max_tokens` of `auto` is training's."""
    group_by: list[Name] | Name | None = field(default_factory=list)
    """Columns of the validation rows. Every result is also reported for each of their values."""

    @property
    def group_columns(self) -> tuple[str, ...]:
        return (self.group_by,) if isinstance(self.group_by, str) else tuple(self.group_by or ())


@dataclass(frozen=True)
class Megatron:
    """How the Megatron strategy splits the model. The processes that are left over are data-parallel."""

    world_size: Count | None = None
    """The number of processes, which is only checked against the actual number."""
    tensor_model_parallel_size: Count = 1
    """The number of ranks over which the heads, the MLPs and the vocabulary are split."""
    pipeline_model_parallel_size: Count = 1
    """The number of pipeline stages over which the layers are split."""
    virtual_pipeline_model_parallel_size: Count | None = None
    """The number of interleaved chunks into which each pipeline rank's layers are split."""
    context_parallel_size: Count = 1
    """The number of ranks over which the tokens are split."""
    sequence_parallel: bool = False
    """Whether the tokens between blocks are split over the tensor-parallel ranks too."""
    checkpoint_tensor_model_parallel_size: Count | None = None
    """The number of shards in a ModelScope GPT-3 checkpoint, which is only checked against its folder."""


@dataclass(frozen=True)
class RunConfig:
    """An Espalier config."""

    framework: Literal["pytorch"] | None = field(default=None, metadata=may_change_on_resume())
    """Accepted so that ModelScope's `configuration.json` loads."""
    task: str | None = field(default=None, metadata=may_change_on_resume())
    """ModelScope's name for the task, which the trainer must serve. A task of `chat` is passed on to the export."""
    pipeline: dict[str, Any] | None = field(default=None, metadata=may_change_on_resume())
    """Accepted so that ModelScope's `configuration.json` loads."""
    plugins: list[Name] | Name = field(default_factory=list, metadata=may_change_on_resume())
    """Modules or `.py` files to import first, so that they can register components."""
    device: Device = field(default="auto", metadata=may_change_on_resume())
    """The kind of device to run on. `auto` is the accelerator that torch finds, or else the CPU."""
    model: ModelSection = field(default=FILLED_IN, metadata=may_change_on_resume(*_FREE_MODEL_KEYS))
    """The model to train: a folder, a LoRA adapter's folder or a hub id, alone or as `{name_or_path, ...}`."""
    ref_model: Component | None = field(default=None, metadata=may_change_on_resume(*_FREE_MODEL_KEYS))
    """A reference model with the same vocabulary. The default is the model as training starts."""
    teacher: Component | None = field(default=None, metadata=may_change_on_resume(*_FREE_MODEL_KEYS))
    """The model that `distill-trainer` learns from, given like `ref_model`."""
    dataset: Dataset = field(default_factory=Dataset)
    """The training and validation data."""
    preprocessor: Preprocessor = field(default_factory=Preprocessor)
    """The length limit and the chat template."""
    train: Train = field(default_factory=Train)
    """The trainer, its loss and optimizer, and the run's length and folder."""
    evaluation: Evaluation = field(default_factory=Evaluation, metadata=may_change_on_resume())
    """When the model is evaluated, and with which metrics."""
    parallel: Component | None = field(default=None, metadata=may_change_on_resume())
    """The strategy that spreads the run over processes. The default under `torchrun` is DDP."""
    megatron: Megatron | None = field(default=None, metadata=may_change_on_resume())
    """The sizes of tensor, pipeline and context parallelism."""
    unconverted: dict[str, Any] | None = field(default=None, metadata=may_change_on_resume())
    """The settings that `espalier convert` could not carry over, with the reasons. They keep a run from starting."""

    @property
    def models(self) -> dict[str, Component]:
        """The sections of the models that the config names, by their keys in `MODEL_ROLES`."""
        return {role: section for role in MODEL_ROLES if (section := getattr(self, role)) is not None}

    def to_dict(self) -> dict[str, Any]:
        """Return the config as the JSON values that `config.json` and checkpoints hold, with its secrets hidden."""
        return hidden(as_json(self))

    def safe_get(self, key_chain: str, default: object = None) -> Any:
        """Return a copy of the value at a dotted key such as `train.hooks[0].type`, or `default` if there is none."""
        return Config(as_json(self)).safe_get(key_chain, default)


def with_extra_keys(key_classes: Sequence[type]) -> type[RunConfig]:
    """Return the class of a config whose section `train` also has the fields of these dataclasses.

    Only the fields are taken over, with their types, defaults and metadata. Their methods are not.

    Raises:
        TypeError: One of them is no dataclass, has a `__post_init__`, or has a field whose name is taken or whose
            type JSON cannot hold.
    """
    if not key_classes:
        return RunConfig
    taken = {known.name for known in dataclasses.fields(Train)}
    extra_fields = []
    for key_class in key_classes:
        if not (isinstance(key_class, type) and dataclasses.is_dataclass(key_class)):
            raise TypeError(f"extra_keys must be a dataclass with a field for each key, got {key_class!r}")
        if hasattr(key_class, "__post_init__"):
            raise TypeError(f"{key_class.__name__}.__post_init__ would not run. Move those keys to a nested dataclass")
        parameters = read_signature(key_class).parameters
        for declared in dataclasses.fields(key_class):
            if declared.name in taken:
                raise TypeError(f"{key_class.__name__} declares train.{declared.name}, which exists. Rename the field")
            if declared.init:
                if not is_kept_as_typed(parameters[declared.name].annotation):
                    raise TypeError(
                        f"train.{declared.name} of {key_class.__name__} would not arrive as its type. Use numbers, "
                        "text, Literal, lists or dicts with text keys of those, or a dataclass outside any list or dict"
                    )
                taken.add(declared.name)
                copied = field(
                    default=declared.default, default_factory=declared.default_factory, metadata=declared.metadata
                )
                extra_fields.append((declared.name, parameters[declared.name].annotation, copied))
    train = dataclasses.make_dataclass("Train", extra_fields, bases=(Train,), frozen=True, kw_only=True)
    # A key without a default is reported as missing, so the section as a whole has no default either.
    train_field = "train", train, field(kw_only=True)
    return dataclasses.make_dataclass("RunConfig", [train_field], bases=(RunConfig,), frozen=True)
