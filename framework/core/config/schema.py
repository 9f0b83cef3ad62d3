"""The config's keys, types and defaults. A `Component` is checked against the signature of the class it names."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic

from framework.core.config.checker import Count, Fraction, Name, Natural, Positive, Share

Component = Any
Entries = Name | dict[str, Any] | list[Name | dict[str, Any]]
Auto = Literal["auto"]
Rule = Literal["auto", "max", "min"]
Precision = Literal["fp32", "bf16", "fp16"]
Device = Literal["auto", "cpu", "cuda", "npu"]
Hub = Literal["auto", "huggingface", "modelscope"]
ALL_LINEAR = "all-linear"
# These need a function, a metric or other scheduler objects, which a config cannot give.
SCHEDULERS_THAT_NEED_CODE = (
    "LRScheduler",
    "ChainedScheduler",
    "LambdaLR",
    "MultiplicativeLR",
    "ReduceLROnPlateau",
    "SequentialLR",
)


@dataclass(frozen=True)
class Lora:
    r: Count = 16
    alpha: Positive = 32
    dropout: Fraction = 0.0
    target_modules: Name | list[Name] = ALL_LINEAR
    """`all-linear` (every linear layer but the head), layer names, or a regular expression for the whole name."""


@dataclass(frozen=True)
class Dataset:
    train: Entries | None = None
    val: Entries | None = None
    val_ratio: Fraction = 0.0
    columns: dict[str, Name | Natural] | list[Name | None] = field(default_factory=dict)
    on_bad_row: Literal["error", "skip"] = "error"
    encoding: Name | None = None


@dataclass(frozen=True)
class Preprocessor:
    max_length: Count | Auto = "auto"
    overflow: Literal["drop", "truncate", "error"] = "drop"
    chat_template: Name | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Dataloader:
    global_batch_size: Count | None = None
    batch_size_per_gpu: Count | None = None
    max_tokens: Count | Auto = "auto"
    shuffle: bool = True


@dataclass(frozen=True)
class EvaluationDataloader(Dataloader):
    shuffle: Literal[False] = False


@dataclass(frozen=True)
class GradClip:
    max_norm: Positive | None = 1.0
    norm_type: Positive = 2.0


@dataclass(frozen=True)
class OptimizerOptions:
    cumulative_iters: Count = 1
    grad_clip: GradClip | None = field(default_factory=GradClip)


@dataclass(frozen=True)
class AnyOptimizer:
    options: OptimizerOptions = field(default_factory=OptimizerOptions)


@dataclass(frozen=True)
class Warmup:
    type: Literal["LinearWarmup", "ConstantWarmup", "ExponentialWarmup"] = "LinearWarmup"
    warmup_iters: Natural | Literal["auto"] = "auto"
    """`auto` is a tenth of the run, and at most 100 steps."""
    warmup_ratio: Share = 0.1
    """The factor on the learning rate at the first step."""

    def steps(self, total_steps: int) -> int:
        return min(100, total_steps // 10) if self.warmup_iters == "auto" else self.warmup_iters

    def factor(self, step: int, total_steps: int) -> float:
        if step >= self.steps(total_steps):
            return 1.0
        remaining = 1 - step / self.steps(total_steps)
        if self.type == "LinearWarmup":
            return 1 - remaining * (1 - self.warmup_ratio)
        return self.warmup_ratio**remaining if self.type == "ExponentialWarmup" else self.warmup_ratio


@dataclass(frozen=True)
class SchedulerOptions:
    by_epoch: bool = False
    warmup: Warmup | None = None


@dataclass(frozen=True)
class AnyScheduler:
    options: SchedulerOptions = field(default_factory=SchedulerOptions)


@dataclass(frozen=True)
class AnyHook:
    priority: int | str | None = None


@dataclass(frozen=True)
class Period:
    by_epoch: bool = True
    interval: Count = 1


@dataclass(frozen=True)
class CheckpointPeriod(Period):
    max_checkpoint_num: Count | None = 2


@dataclass(frozen=True)
class Best:
    metric_key: Name
    rule: Rule = "auto"


@dataclass(frozen=True)
class Checkpointing:
    period: CheckpointPeriod = field(default_factory=CheckpointPeriod)
    best: Best | None = None


@dataclass(frozen=True)
class Logging:
    interval: Count = 1
    tensorboard: bool = True


@dataclass(frozen=True)
class Export:
    merge_lora: bool = True
    dtype: Precision = "fp32"


@dataclass(frozen=True)
class Train:
    type: Name = "trainer"
    work_dir: Name = "work_dir"
    max_epochs: Count | None = None
    max_iters: Count | None = None
    train_iters_per_epoch: Count | None = None
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 42
    precision: Literal[Auto, Precision] = "auto"
    activation_checkpointing: bool | Auto = "auto"
    compile: bool = False
    loss: Component = None
    dataloader: Dataloader = field(default_factory=Dataloader)
    optimizer: Component = None
    lr_scheduler: Component = None
    checkpoint: Checkpointing = field(default_factory=Checkpointing)
    logging: Logging = field(default_factory=Logging)
    export: Export = field(default_factory=Export)
    hooks: list[Component] = field(default_factory=list)


@dataclass(frozen=True)
class Generation:
    max_new_tokens: Count = 256


@dataclass(frozen=True)
class Evaluation:
    metrics: list[Component] | Name | dict[str, Any] | None = None
    period: Period = field(default_factory=Period)
    at_start: bool | Auto = "auto"
    generation: Generation | None = None
    dataloader: EvaluationDataloader = field(default_factory=EvaluationDataloader)


@dataclass(frozen=True)
class Megatron:
    world_size: Count | None = None
    tensor_model_parallel_size: Count = 1
    pipeline_model_parallel_size: Count = 1
    virtual_pipeline_model_parallel_size: Count | None = None
    context_parallel_size: Count = 1
    sequence_parallel: bool = False
    checkpoint_tensor_model_parallel_size: Count | None = None


@dataclass(frozen=True)
class Root:
    framework: Literal["pytorch"] | None = None
    task: str | None = None
    pipeline: dict[str, Any] | None = None
    plugins: list[Name] | Name = field(default_factory=list)
    device: Device = "auto"
    model: Component = None
    ref_model: Component = None
    dataset: Dataset = field(default_factory=Dataset)
    preprocessor: Preprocessor = field(default_factory=Preprocessor)
    train: Train = field(default_factory=Train)
    evaluation: Evaluation = field(default_factory=Evaluation)
    parallel: Component = None
    megatron: Megatron | None = None
