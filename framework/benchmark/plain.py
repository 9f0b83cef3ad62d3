"""SFT and DPO in plain transformers: padded batches, all logits, and a reference model that stays in memory."""

import copy
import time
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from framework.benchmark.job import LEARNING_RATE, Job, Measurement
from framework.benchmark.measure import lora_config, measured, peer_dtype
from framework.benchmark.rows import Rows

Answer = tuple[Tensor, int]
"""The tokens of a prompt and its answer, and where the answer begins."""


def run_plain(job: Job, rows: Rows) -> Measurement:
    from peft import get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job.model)
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=peer_dtype(job)).to(job.device).eval()
    reference = copy.deepcopy(model) if job.objective == "dpo" and not job.lora else None
    model = get_peft_model(model, lora_config()) if job.lora else model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0.0, fused=True)
    encoded = [_answers(tokenizer, row) for row in rows]

    started, losses, size = time.perf_counter(), [], job.peer_batch_size or job.batch_size
    for first in range(0, len(rows), job.batch_size):
        batch, total = encoded[first : first + job.batch_size], torch.zeros((), device=job.device)
        labels = sum(len(ids) - start for row in batch for ids, start in row)
        for top in range(0, len(batch), size):
            answers = [answer for row in batch[top : top + size] for answer in row]
            logps = _logps(job, model, answers)
            if job.objective == "dpo":
                with torch.no_grad(), nullcontext() if reference else model.disable_adapter():
                    before = _logps(job, reference or model, answers)
                chosen, rejected = (logps - before).view(-1, 2).unbind(1)
                loss = -F.logsigmoid(0.1 * (chosen - rejected)).sum() / len(batch)
            else:
                loss = -logps.sum() / labels
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(total))
    return measured(job, started, losses)


def _answers(tokenizer: Any, row: dict[str, Any]) -> list[Answer]:
    start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
    wholes = (row["prompt"] + row[name] for name in ("completion", "chosen", "rejected") if name in row)
    return [(torch.tensor(tokenizer.apply_chat_template(whole)["input_ids"]), start) for whole in wholes]


def _logps(job: Job, model: Any, answers: list[Answer]) -> Tensor:
    padded = pad_sequence([ids for ids, _ in answers], batch_first=True, padding_value=-100).to(job.device)
    starts = torch.tensor([start for _, start in answers], device=job.device)
    labels = padded.masked_fill(torch.arange(padded.shape[1], device=job.device) < starts[:, None], -100)
    with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16"):
        # Padding on the right needs no mask under causal attention, which lets it take the fastest kernel.
        logits = model(input_ids=padded.clamp(min=0), use_cache=False).logits[:, :-1]
    losses = F.cross_entropy(logits.flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="none")
    return -losses.view(len(answers), -1).sum(1)
