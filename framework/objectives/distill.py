"""Distillation: the student learns a teacher's whole distribution over the next token."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.core.capabilities import Capability, declares
from framework.core.config.checker import Checker
from framework.core.config.rollout import Rollout
from framework.core.errors import ConfigError, DataError
from framework.core.runtime.device import upload
from framework.data import Batch, Example, PromptEncoder, PromptParser, RowEncoder, RowParser, TokenizedSet
from framework.data.example import RowFlag
from framework.engine import CachedReference, Engine, LoadedModel, Step
from framework.engine.live_reference import frozen_bytes
from framework.engine.model_setup import ModelSetup
from framework.losses import AnswerScores, Jsd
from framework.models import ModelSource, PackedModel, build_scorer
from framework.models.forward.decoding import require_decoder
from framework.models.forward.drawing import Sampling
from framework.models.forward.heads.distillation import StudentHead, TeacherHead
from framework.models.forward.heads.labels import LinearLabelHead
from framework.models.forward.sampling import Request
from framework.objectives.base import Defaults
from framework.objectives.sft import SftObjective
from framework.ops.divergence import Divergence
from framework.rollouts import EVALUATION_STEP, Episode

_SAMPLING_KEYS = "max_new_tokens", "temperature", "top_p", "top_k"


class DistillObjective(SftObjective):
    """SFT's rows, of which the student may answer a share itself. With `train.on_policy` at 1, rows are prompts."""

    loss_family = Jsd
    defaults = Defaults(loss="jsd", lr=2e-5, lora_lr=2e-4, metrics=("divergence", "ppl"))
    own_keys = "teacher", "train.on_policy", "train.teacher_top_k", "train.rollout"
    values_key = "divergences"
    criterion: Jsd
    teacher: LoadedModel | None = None

    @classmethod
    def check_config(cls, checker: Checker, cfg: dict[str, Any]) -> None:
        train, evaluation = cfg["train"], cfg["evaluation"]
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

    @classmethod
    def field_names(cls, cfg: Mapping[str, Any]) -> set[str]:
        return super().field_names(cfg) | PromptParser("prompt").field_names

    def set_up(self, tokenizer: Any = None, train_rows: Any = None, val_rows: Any = None) -> None:
        self.samples_rows = self.cfg.train.on_policy > 0
        try:
            super().set_up(tokenizer, train_rows, val_rows)
        except DataError as error:
            lacks_answers = self.cfg.train.on_policy < 1 and re.search("is missing|no assistant turn", str(error))
            raise (
                DataError(f"{error}\nRows without answers need train.on_policy=1.") if lacks_answers else error
            ) from None
        _ = self.divergence  # This checks the teacher's tokenizer before any weights load.

    def build_parser(self) -> RowParser:
        columns: Any = self.cfg.dataset.columns
        return PromptParser("prompt", columns) if self.cfg.train.on_policy == 1 else super().build_parser()

    def build_encoder(self, tokenizer: Any) -> RowEncoder:
        options = self.cfg.to_dict()["preprocessor"]["chat_template_kwargs"]
        return PromptEncoder(tokenizer, options) if self.cfg.train.on_policy == 1 else super().build_encoder(tokenizer)

    def check_training_data(self) -> None:
        super().check_training_data()
        if 0 < self.cfg.train.on_policy < 1 and not self.data.train.examples.column("has_target").any():
            raise ConfigError("train.on_policy: no row has a prompt for the student to answer. Remove this key.")
        if self.cfg.train.on_policy == 1 and self.data.longest >= self.longest_sequence():
            raise ConfigError(
                "preprocessor.max_length: a prompt leaves the models no position for an answer. Lower it."
            )

    # The two models

    @cached_property
    def teacher_source(self) -> ModelSource:
        source = self.other_source("teacher")
        assert source is not None
        return source

    @cached_property
    def divergence(self) -> Divergence:
        sizes = (source.config.get_text_config().vocab_size for source in (self.source, self.teacher_source))
        return Divergence(self.criterion.beta, self.criterion.temperature, min(sizes))

    def longest_sequence(self) -> int:
        rollout = self.cfg.train.rollout
        longest = self.data.longest + (rollout.max_new_tokens if rollout else 0)
        return min(longest, self.source.positions or longest, self.teacher_source.positions or longest)

    def default_max_tokens(self) -> int:
        """The teacher takes memory too."""
        return self.runtime.short_rows_max_tokens

    def largest_unit(self) -> int:
        return max(super().largest_unit(), self.longest_sequence())

    def pack(self, model: Any) -> PackedModel:
        packed = super().pack(model)
        if self.samples_rows:
            require_decoder(packed)
        how = self.divergence if self.teacher is None else self._teacher_head.how
        packed.head = StudentHead(_linear_head(packed, "model"), how, self._targets)
        return packed

    def pack_teacher(self, model: Any) -> PackedModel:
        packed, top_k = build_scorer(model, self.runtime, self.longest_sequence()), self.cfg.train.teacher_top_k
        top_k = top_k and min(top_k, self.divergence.vocabulary)
        packed.head = TeacherHead(_linear_head(packed, "teacher"), self.divergence, self.runtime.dtype, top_k)
        return packed

    def cached_reference(self, engine: Engine) -> CachedReference | None:
        if (top_k := self.cfg.train.teacher_top_k) is None:
            return None
        variant = f"-top{top_k}-of{self.divergence.vocabulary}-at{self.divergence.temperature:g}".replace(".", "_")
        return CachedReference(engine, self.teacher_source, self.pack_teacher, variant)

    def reserved_bytes(self, setup: ModelSetup) -> int:
        if self.cfg.train.teacher_top_k:
            return 0
        output_layer = (
            self.teacher_source.meta_model.get_output_embeddings().weight.numel() * self.runtime.dtype.itemsize
        )
        return frozen_bytes(self.teacher_source, setup, in_half=True) + output_layer

    def load_other_models(self, engine: Engine) -> None:
        if self.cfg.train.teacher_top_k is None:
            self.teacher = engine.setup.load_frozen(self.teacher_source, self.pack_teacher, in_half=True)
            self.other_model = self.teacher.fingerprint

    @property
    def _teacher_head(self) -> TeacherHead:
        assert self.teacher is not None
        assert isinstance(self.teacher.packed.head, TeacherHead)
        return self.teacher.packed.head

    def _targets(self, batch: Batch) -> Tensor:
        if self.reference is None:
            return torch.cat([self._teacher_head.states[id(sequence)] for sequence in batch.sequences])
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
            self._teacher_head.states.clear()
            strategy = self.teacher.strategy.eval()
            strategy.collect(rows, engine.cut(strategy, rows, engine.budget.plan.max_tokens))

    def _with_own_answers(self, rows: Sequence[Example], step: int, engine: Engine) -> list[Example]:
        """Replace the last answer of the rows that are drawn, and train those on that answer alone."""
        settings, share = self.cfg.train.rollout, self.cfg.train.on_policy
        assert settings is not None
        requests, repeats = {}, Counter[int]()
        for index, row in enumerate(rows):
            seed, repeats[row.row] = (self.cfg.train.seed, step, row.row, repeats[row.row]), repeats[row.row] + 1
            if share == 1 or (row.has_target and np.random.RandomState((*seed, 1)).rand() < share):
                prompt = row.sequences[-1].input_ids[: row.sequences[-1].last_answer]
                requests[index] = Request(
                    prompt, min(settings.max_new_tokens, self.longest_sequence() - len(prompt)), seed
                )
        samples = engine.sample(list(requests.values()), Sampling(settings.temperature, settings.top_p, settings.top_k))
        answered = list(rows)
        for (index, request), sample in zip(requests.items(), samples, strict=True):
            answered[index] = Episode(rows[index], request.seed, [(request.prompt, sample)]).as_example()
        return answered

    # Evaluation

    def has_loss(self, data: TokenizedSet) -> bool:
        return False  # The number of sampled tokens is not known ahead, so the metric `divergence` reports it.

    @declares(Capability.KNOWN_METRICS)
    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return SFT's outputs, and `divergences`: the sum over each row's labels, of shape (rows, 1)."""
        scored = (
            Batch(self._with_own_answers(batch.examples, EVALUATION_STEP, engine))
            if self.cfg.train.on_policy == 1
            else batch
        )
        self._run_teacher(scored.examples, engine)
        output = engine.forward(scored.examples, self.eval_max_tokens(engine))
        scores = self.scores(output.extras["token_logps"], scored)
        outputs = {"logps": scores.logps, "lengths": scores.lengths, "token_logps": scores.token_logps}
        return outputs | {"divergences": scores.per_answer(output.values)} | self.generated_outputs(batch, engine)


def _linear_head(packed: PackedModel, key: str) -> LinearLabelHead:
    if not isinstance(packed.head, LinearLabelHead):
        raise ConfigError(
            f"{key}.name_or_path: distillation needs an output layer that is a plain linear layer, without an adapter."
        )
    return packed.head
