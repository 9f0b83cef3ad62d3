"""Distillation: the student learns a teacher's whole distribution over the next token."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.config import Checker, Rollout, RunConfig
from framework.core import Capability, ConfigError, Model, Tokenizer, declares
from framework.core.runtime.device import Runtime, upload
from framework.data import (
    Batch,
    Example,
    PromptEncoder,
    PromptParser,
    RowEncoder,
    RowFlag,
    RowParser,
    RunData,
    TokenizedSet,
)
from framework.data.layouts.dialogue_layouts import REASONING
from framework.data.tokens.template import Template
from framework.data.tokens.vocabulary import Vocabulary
from framework.engine import CachedReference, Engine, ModelSetup, Request, Sampling, Step, Workload
from framework.engine.frozen_model import FrozenModel
from framework.generation.decoders import require_decoder
from framework.losses import AnswerScores, Jsd
from framework.models import ModelSource, PackedModel, pack_language_model
from framework.models.forward.heads.distillation import StudentHead, TeacherHead
from framework.models.forward.heads.labels import LinearLabelHead
from framework.objectives.base import Defaults
from framework.objectives.prompt_reader import prompt_parser
from framework.objectives.row_reader import RowReader
from framework.objectives.second_model import second_model
from framework.objectives.sft import SftObjective
from framework.ops.divergence import Divergence
from framework.rl.episodes import EVALUATION_STEP, Episode

_SAMPLING_KEYS = "max_new_tokens", "temperature", "top_p", "top_k"


class DistillReader(RowReader):
    """Reads SFT's rows, or with `train.on_policy` at 1 their prompts alone."""

    def parser(self, columns: dict[str, str | int]) -> RowParser:
        if self.cfg.train.on_policy == 1:
            return prompt_parser(self.cfg, "prompt", columns)
        advice = "Rows without answers need train.on_policy=1."
        return RowParser(self.layouts, columns, self.extra_fields, advice_without_answer=advice)

    def field_names(self) -> set[str]:
        return super().parser({}).field_names | {REASONING} | PromptParser("prompt").field_names

    def encoder(self, tokenizer: Tokenizer, source: ModelSource) -> RowEncoder:
        if self.cfg.train.on_policy == 1:
            return PromptEncoder(tokenizer, self.cfg.preprocessor.chat_template_kwargs)
        return super().encoder(tokenizer, source)


class Teacher(FrozenModel):
    """A teacher that stays loaded, with a `TeacherHead`, which holds a whole copy of its output layer."""

    @property
    def head(self) -> TeacherHead:
        assert isinstance(self.loaded.packed.head, TeacherHead)
        return self.loaded.packed.head

    def resident_bytes(self, setup: ModelSetup) -> int:
        output_layer = self.source.meta_model.get_output_embeddings().weight
        return super().resident_bytes(setup) + output_layer.numel() * setup.runtime.dtype.itemsize


class DistillObjective(SftObjective):
    """SFT's rows, of which the student may answer a share itself. With `train.on_policy` at 1, rows are prompts."""

    reader_class = DistillReader
    loss_family = Jsd
    defaults = Defaults(loss="jsd", lr=2e-5, lora_lr=2e-4, metrics=("divergence", "ppl"))
    optional_keys = "teacher", "train.on_policy", "train.teacher_top_k", "train.rollout"
    values_key = "divergences"
    criterion: Jsd

    def __init__(self, cfg: RunConfig, source: ModelSource, runtime: Runtime, tokenized: RunData) -> None:
        super().__init__(cfg, source, runtime, tokenized)
        self.samples_rows = cfg.train.on_policy > 0
        teacher_source = second_model(cfg, "teacher", tokenized)
        assert teacher_source is not None
        self.teacher_source = teacher_source
        self.teacher = None if cfg.train.teacher_top_k else Teacher(teacher_source, self._pack_teacher, in_half=True)
        vocabulary = min(one.config.get_text_config().vocab_size for one in (source, teacher_source))
        self.divergence = Divergence(self.criterion.beta, self.criterion.temperature, vocabulary)

    @classmethod
    def check_config(cls, checker: Checker, cfg: dict[str, Any]) -> None:
        train = cfg["train"]
        evaluation = cfg["evaluation"]
        if cfg["teacher"] is None:
            checker.add("teacher.name_or_path", "missing. Name the model to learn from.")
        if train["on_policy"] and train["teacher_top_k"]:
            checker.add(
                "train.teacher_top_k", "the student's own answers need the teacher itself. Remove it or on_policy."
            )
        if train["rollout"] and not train["on_policy"]:
            checker.add("train.rollout", "nothing is sampled while train.on_policy is 0. Set that, or remove this.")
        if train["on_policy"]:
            train["rollout"] = train["rollout"] or asdict(Rollout())
            for name, default in asdict(Rollout()).items():
                if name not in _SAMPLING_KEYS and train["rollout"][name] != default:
                    checker.add(f"train.rollout.{name}", "only grpo-trainer uses it. Remove it.")
        if train["on_policy"] == 1:
            evaluation["metrics"] = evaluation["metrics"] or [{"type": "divergence"}]
            if any(metric["type"] in ("ppl", "loss-metric", "text-gen-metric") for metric in evaluation["metrics"]):
                checker.add(
                    "evaluation.metrics", "with train.on_policy at 1, rows have no answers to measure. Remove it."
                )

    def check_training_data(self) -> None:
        super().check_training_data()
        if self.cfg.dataset.rules > 2 and not self.data.train.examples.having(RowFlag.DOCUMENT).all():
            self._require_teachers_format()
        if 0 < self.cfg.train.on_policy < 1 and not self.data.train.examples.column("has_gold_answer").any():
            raise ConfigError("train.on_policy: no row has a prompt for the student to answer. Remove this key.")
        if self.cfg.train.on_policy == 1 and self.data.longest >= self.longest_sequence():
            raise ConfigError(
                "preprocessor.max_length: a prompt leaves the models no position for an answer. Lower it."
            )

    def _require_teachers_format(self) -> None:
        """Refuse dialogues that the teacher would read in another form than its own, in which it seldom stops."""
        tokenizer = self.teacher_source.load_tokenizer()
        if not tokenizer.chat_template:
            return
        teachers = Template(Vocabulary(tokenizer), {})
        own = Template(Vocabulary(self.data.tokenizer), {})
        if not own.tokenizer.chat_template:
            problem = "the student has none, so the teacher would read bare text"
        elif _turn_format(own) != _turn_format(teachers):
            problem = (
                "the student's marks turns otherwise than the teacher's, which would read a form that is new to it"
            )
        else:
            return
        teacher = shlex.quote(self.teacher_source.name)
        raise ConfigError(
            f"preprocessor.chat_template: {problem}, and would not teach where an answer ends. To train and export the "
            f"student with the teacher's template, set preprocessor.chat_template={teacher}"
        )

    # The two models

    def longest_sequence(self) -> int:
        rollout = self.cfg.train.rollout
        longest = self.data.longest + (rollout.max_new_tokens if rollout else 0)
        return min(longest, self.source.positions or longest, self.teacher_source.positions or longest)

    def workload(self) -> Workload:
        workload = super().workload()
        return replace(
            workload,
            largest_unit=max(workload.largest_unit, workload.longest_sequence),
            ideal_tokens=self.runtime.short_rows_max_tokens,  # The teacher takes memory too.
            companions=(*filter(None, [self.teacher]), *self.metric_inputs.companions),
        )

    def pack(self, model: Model) -> PackedModel:
        packed = super().pack(model)
        if self.samples_rows:
            require_decoder(packed)
        how = self.teacher.head.how if self.teacher else self.divergence
        return packed.with_head(StudentHead(_linear_head(packed, "model"), how, self._targets))

    def _pack_teacher(self, model: Model) -> PackedModel:
        packed = pack_language_model(model, self.runtime, self.longest_sequence())
        top_k = self.cfg.train.teacher_top_k and min(self.cfg.train.teacher_top_k, self.divergence.vocabulary)
        return packed.with_head(
            TeacherHead(_linear_head(packed, "teacher"), self.divergence, self.runtime.dtype, top_k)
        )

    @cached_property
    def reference(self) -> CachedReference | None:
        """The teacher's likeliest tokens, if `train.teacher_top_k` has them stored before training."""
        if (top_k := self.cfg.train.teacher_top_k) is None:
            return None
        variant = f"-top{top_k}-of{self.divergence.vocabulary}-at{self.divergence.temperature:g}".replace(".", "_")
        return CachedReference(self.teacher_source, self._pack_teacher, variant)

    def _targets(self, batch: Batch) -> Tensor:
        if self.teacher is not None:
            return torch.cat([self.teacher.head.states[id(sequence)] for sequence in batch.sequences])
        assert self.reference is not None
        labels = sum(sequence.label_count for sequence in batch.sequences)
        return upload(self.reference.logprobs(batch).view(labels, -1), self.runtime.device)

    # A step

    def prepare_step(self, rows: Sequence[Example], engine: Engine) -> Step:
        if self.samples_rows:
            rows = self._with_own_answers(rows, engine.step, engine)
        self._run_teacher(rows, engine)
        lengths = [row.sequences[0].label_count for row in rows if RowFlag.SAMPLED in row.remarks]
        metrics = {"completion_length": sum(lengths) / len(lengths)} if lengths else {}
        return replace(super().prepare_step(rows, engine), metrics=metrics)

    @declares(Capability.LINEAR)
    def scores(self, values: Tensor, batch: Batch) -> AnswerScores:
        weights = None if batch.label_weights is None else upload(batch.label_weights, values.device)
        return AnswerScores(values, batch.label_counts, weights=weights)

    def _run_teacher(self, rows: Sequence[Example], engine: Engine) -> None:
        """Leave the teacher's states on the ranks on which the student's head will get the same rows."""
        if self.teacher is not None:
            self.teacher.head.states.clear()
            engine.forward_with(self.teacher.loaded, rows)

    def _with_own_answers(self, rows: Sequence[Example], step: int, engine: Engine) -> list[Example]:
        """Replace the last answer of the rows that are drawn, and train those on that answer alone."""
        settings = self.cfg.train.rollout
        share = self.cfg.train.on_policy
        assert settings is not None
        requests = {}
        repeats = Counter[int]()
        for index, row in enumerate(rows):
            seed = self.cfg.train.seed, step, row.row, repeats[row.row]
            repeats[row.row] += 1
            if share == 1 or (row.has_gold_answer and np.random.RandomState((*seed, 1)).rand() < share):
                prompt = row.sequences[-1].input_ids[: row.sequences[-1].last_answer]
                limit = min(settings.max_new_tokens, self.longest_sequence() - len(prompt))
                requests[index] = Request(prompt, limit, seed, images=row.images)
        samples = engine.sample(list(requests.values()), Sampling(settings.temperature, settings.top_p, settings.top_k))
        answered = list(rows)
        for (index, request), sample in zip(requests.items(), samples, strict=True):
            answered[index] = Episode(rows[index], request.seed, [(request.prompt, sample)]).as_example()
        return answered

    # Evaluation

    def has_loss(self, data: TokenizedSet) -> bool:
        return False  # The number of sampled tokens is not known ahead, so the metric `divergence` reports it.

    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return SFT's outputs, and `divergences`: the sum over each row's labels, of shape (rows, 1)."""
        scored = (
            Batch(self._with_own_answers(batch.examples, EVALUATION_STEP, engine))
            if self.cfg.train.on_policy == 1
            else batch
        )
        self._run_teacher(scored.examples, engine)
        output = engine.forward(scored.examples, engine.eval_max_tokens)
        scores = self.scores(output.extras["token_logps"], scored)
        outputs = {"logps": scores.logps, "lengths": scores.lengths, "token_logps": scores.token_logps}
        return outputs | {"divergences": scores.per_answer(output.values)} | self.metric_inputs.outputs(batch, engine)


def _turn_format(template: Template) -> tuple[str, list[int]]:
    """Return what the template writes before an answer, and the token with which it ends one."""
    return template.answer_header.strip(), template.stop_tokens[:1]


def _linear_head(packed: PackedModel, key: str) -> LinearLabelHead:
    if not isinstance(packed.head, LinearLabelHead):
        raise ConfigError(
            f"{key}.name_or_path: distillation needs an output layer that is a plain linear layer, without an adapter."
        )
    return packed.head
