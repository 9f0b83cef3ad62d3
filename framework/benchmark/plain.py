"""Trains SFT and DPO in plain transformers: padded batches, all logits, and a reference model that stays in memory."""

import copy
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from framework.benchmark.job import Job, Measurement, Record
from framework.benchmark.measure import finish_measurement
from framework.benchmark.settings import peer_dtype, peer_lora_config
from framework.core import Model, Tokenizer

DPO_BETA = 0.1


class _Answer(NamedTuple):
    """The tokens of a prompt and its answer, and the index at which the answer starts."""

    input_ids: Tensor
    start: int


def run_plain(job: Job, records: list[Record]) -> Measurement:
    """Measure SFT or DPO in a bare training loop."""
    from peft import get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job.model)
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=peer_dtype(job)).to(job.device).eval()
    reference = copy.deepcopy(model) if job.objective == "dpo" and not job.lora else None
    if job.lora:
        model = get_peft_model(model, peer_lora_config(job))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, job.learning_rate, weight_decay=0.0, fused=True)
    examples = [_tokenize(tokenizer, record) for record in records]
    micro_batch_size = job.peer_batch_size or job.batch_size

    losses = []
    started = time.perf_counter()
    for batch_start in range(0, len(examples), job.batch_size):
        batch = examples[batch_start : batch_start + job.batch_size]
        label_count = sum(len(answer.input_ids) - answer.start for example in batch for answer in example)
        step_loss = torch.zeros((), device=job.device)
        for start in range(0, len(batch), micro_batch_size):
            answers = [answer for example in batch[start : start + micro_batch_size] for answer in example]
            logprobs = _logprobs(job, model, answers)
            if job.objective == "dpo":
                log_ratios = logprobs - _reference_logprobs(job, model, reference, answers)
                chosen, rejected = log_ratios.view(-1, 2).unbind(1)
                loss = -F.logsigmoid(DPO_BETA * (chosen - rejected)).sum() / len(batch)
            else:
                loss = -logprobs.sum() / label_count
            loss.backward()
            step_loss += loss.detach()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(step_loss))
    return finish_measurement(job, started, losses)


def _tokenize(tokenizer: Tokenizer, record: Record) -> list[_Answer]:
    start = len(tokenizer.apply_chat_template(record["prompt"], add_generation_prompt=True)["input_ids"])
    chats = [record["prompt"] + record[name] for name in ("completion", "chosen", "rejected") if name in record]
    return [_Answer(torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"]), start) for chat in chats]


@torch.no_grad()
def _reference_logprobs(job: Job, model: Model, reference: Model | None, answers: list[_Answer]) -> Tensor:
    """Score with the frozen copy. With LoRA there is none, and the reference is `model` without its adapter."""
    if reference is not None:
        return _logprobs(job, reference, answers)
    with model.disable_adapter():
        return _logprobs(job, model, answers)


def _logprobs(job: Job, model: Model, answers: list[_Answer]) -> Tensor:
    """Return the log-probability of each answer, with shape `[answers]`."""
    padded = pad_sequence([answer.input_ids for answer in answers], batch_first=True, padding_value=-100).to(job.device)
    starts = torch.tensor([answer.start for answer in answers], device=job.device)
    labels = padded.masked_fill(torch.arange(padded.shape[1], device=job.device) < starts[:, None], -100)
    with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16"):
        # Padding on the right needs no mask under causal attention, which lets it take the fastest kernel.
        logits = model(input_ids=padded.clamp(min=0), use_cache=False).logits[:, :-1]
    losses = F.cross_entropy(logits.flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="none")
    return -losses.view(len(answers), -1).sum(1)
