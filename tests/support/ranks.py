"""Runs many jobs on real gloo processes in one launch: `python -m tests.support.ranks PROCESSES FOLDER`.

The ranks are forked after the imports, which take longer than the jobs.
"""

import contextlib
import gc
import json
import multiprocessing.connection
import os
import signal
import socket
import sys
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import transformers

import framework
from framework.core import hub
from framework.core.runtime import distributed, spill
from framework.core.runtime.crash_stacks import CRASH_STACKS
from framework.models.forward import compile as compiling
from framework.models.layers import decoder_layers
from framework.trainers import TRAINERS, EmbeddingTrainer, SftTrainer
from tests.support import vllm_library
from tests.support.runs import KillBefore, Killed

ROOT = Path(__file__).parents[2]
# Over gloo, these corrupt the heap now and then. `tests/soak/gloo_race.py` says why.
COALESCED_COLLECTIVES = "allgather_coalesced_", "allgather_into_tensor_coalesced_", "allreduce_coalesced_"


@TRAINERS.register_module(module_name="plain-wrapper-trainer", force=True)
class PlainWrapper(SftTrainer):
    def to_parallel(self, model):
        return torch.nn.Sequential(model)


@TRAINERS.register_module(module_name="torch-ddp-trainer", force=True)
class TorchDdp(SftTrainer):
    def to_parallel(self, model):
        return torch.nn.parallel.DistributedDataParallel(model) if distributed.world_size() > 1 else model


@TRAINERS.register_module(module_name="dropout-checking-trainer", force=True)
class DropoutChecking(EmbeddingTrainer):
    def train_step(self, model, inputs):
        passes = {False: [], True: []}

        def keep(module, arguments, output):
            if arguments[0] is not module.filler:
                passes[output.requires_grad].append(output.detach())

        with self.engine.loaded.packed.register_forward_hook(keep):
            super().train_step(model, inputs)
        if passes[False]:
            torch.testing.assert_close(passes[True], passes[False], rtol=1e-5, atol=1e-6)
        norms = [p.detach() for name, p in self.model.named_parameters() if name == "ln_f.weight"]
        if not hasattr(norms[0], "to_local"):  # Every rank holds this one whole.
            assert all(theirs.equal(norms[0]) for theirs in distributed.gather(norms[0]))


@TRAINERS.register_module(module_name="bucket-checking-trainer", force=True)
class BucketChecking(SftTrainer):
    """Its second step leaves a layer's MLP unused. Under DDP, every gradient must accumulate in its bucket."""

    def train_step(self, model, inputs):
        shares_storage = []

        def note(parameter):
            if not getattr(getattr(model, "engine", None), "require_backward_grad_sync", True):
                shares_storage.append(parameter.grad.untyped_storage().nbytes() > parameter.grad.nbytes)

        with contextlib.ExitStack() as hooks:
            for parameter in self.model.parameters():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(note))
            if self.step == 1:
                mlp = self.model.model.layers[1].mlp
                hooks.enter_context(mlp.register_forward_hook(lambda module, given, output: output.detach()))
            super().train_step(model, inputs)
        if distributed.world_size() > 1 and len(inputs) > 2:
            assert shares_storage
            assert all(shares_storage)


@TRAINERS.register_module(module_name="gather-checking-trainer", force=True)
class GatherChecking(SftTrainer):
    """Under FSDP, most of each layer's weights must be gathered in bf16."""

    def train_step(self, model, inputs):
        shares = []

        def note(layer, arguments):
            half = sum(p.numel() for p in layer.parameters() if p.dtype == torch.bfloat16)
            shares.append(half / sum(p.numel() for p in layer.parameters()))

        with contextlib.ExitStack() as hooks:
            for layer in decoder_layers(self.model):
                hooks.enter_context(layer.register_forward_pre_hook(note))
            super().train_step(model, inputs)
        assert distributed.world_size() == 1 or 0.9 < max(shares) < 1, shares


@TRAINERS.register_module(module_name="lingering-trainer", force=True)
class Lingering(SftTrainer):
    """Its main rank is still in the job well after the others have finished it."""

    def train(self):
        super().train()
        if self.is_main:
            time.sleep(2)


@TRAINERS.register_module(module_name="aborting-trainer", force=True)
class Aborting(SftTrainer):
    """Its last rank dies of a signal, as it would on a corrupt heap."""

    def train_step(self, model, inputs):
        if distributed.rank() == distributed.world_size() - 1:
            os.abort()
        super().train_step(model, inputs)


def run_job(job, work_dir):
    """`job` has `options`, `rows` and `val`, and may have `kill_before` a step, or `own_optimizer`."""
    options = {**job["options"], "train.work_dir": str(job.get("work_dir", work_dir))}
    arguments = {"cfg_options": options, "train_dataset": job["rows"], "eval_dataset": job["val"]}
    if job.get("own_optimizer"):
        model = transformers.AutoModelForCausalLM.from_pretrained(options["model.name_or_path"])
        groups = [{"params": [p for p in model.parameters() if p.ndim == ndim], "lr": ndim / 10} for ndim in (1, 2)]
        arguments |= {"model": model, "optimizers": (torch.optim.SGD(groups, momentum=0.9), None)}
    trainer = framework.build_trainer(default_args=arguments)
    trainer.register_hook(KillBefore(job.get("kill_before", 0)))
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        if job["options"].get("train.rollout.engine") == {"type": "vllm"}:
            vllm_library.install(patch)
        trainer.train()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def rank_environment(rank, processes, port):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in names.items()}


def _forbid_coalesced_collectives():
    """Make a job fail every time that it would risk the heap. That lasts while the returned library is alive."""

    def refuse(*arguments, **options):
        raise AssertionError("a coalesced collective, such as DTensor's full_tensor(), can corrupt the heap over gloo")

    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that the kernels are replaced.
        for name in COALESCED_COLLECTIVES:
            library.impl(name, refuse, "CPU")
    return library


def job_heading(name):
    """Return the line that each rank writes to the log as it starts a job."""
    return f"== job {name} ==\n"


def _rank(rank, processes, port, folder, between_jobs):
    os.environ.update(rank_environment(rank, processes, port))
    CRASH_STACKS.enable()
    _library = _forbid_coalesced_collectives()
    for name, job in json.loads((folder / "jobs.json").read_text()).items():
        # No rank starts a job before all have finished the last, so a failure belongs to the job that started last.
        between_jobs.wait()
        os.write(2, job_heading(name).encode())  # One write, which another rank's output cannot split.
        # Or one job's reference pass would serve them all.
        os.environ["ESPALIER_CACHE"] = str(folder / "cache" / name / str(rank * job.get("own_caches", 0)))
        os.environ.pop("LOCAL_WORLD_SIZE", None)
        if job.get("machine_size"):
            os.environ["LOCAL_WORLD_SIZE"] = str(job["machine_size"])
        if job.get("forbids_hub_on_rank") == rank:
            hub._locate_on_huggingface = hub._modelscope_snapshot = lambda *given, **options: 1 / 0
        torch._dynamo.utils.counters.clear()
        try:
            run_job(job, folder / name)
            assert torch.nn.functional.linear is torch._C._nn.linear  # ZeRO-3 replaces it.
            # One graph serves all layers and lengths. Evaluation mode may take a second one.
            assert torch._dynamo.utils.counters["frames"]["total"] <= 2
        except framework.UserError as error:
            (folder / f"{name}.refused").write_text(str(error))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    between_jobs.wait()
    os._exit(0)


def _main(processes, folder):
    import deepspeed  # noqa: F401
    import megatron.core  # noqa: F401
    import peft  # noqa: F401

    torch.set_num_threads(1)
    compiling.BACKEND = "aot_eager"  # It traces as Inductor does, and needs no C compiler.
    spill.SMALLEST_BYTES = 0  # Tiny models take the way of large ones.
    transformers.utils.logging.disable_progress_bar()
    gc.freeze()  # Or each collection in a rank would walk, and so copy, all that is imported.
    fork = multiprocessing.get_context("fork")
    shared = processes, free_port(), folder, fork.Barrier(processes)
    ranks = [fork.Process(target=_rank, args=(rank, *shared), daemon=True) for rank in range(processes)]
    for rank in ranks:
        rank.start()
    while alive := [rank.sentinel for rank in ranks if rank.exitcode is None]:
        multiprocessing.connection.wait(alive, timeout=1)
        if any(rank.exitcode for rank in ranks):
            break
    for number, rank in enumerate(ranks):
        if rank.exitcode and rank.exitcode < 0:
            print(f"rank {number} died of {signal.Signals(-rank.exitcode).name}", file=sys.stderr, flush=True)
    gc.unfreeze()  # Triton reports what is frozen at exit as leaked, which would bury a failure in the log.
    sys.exit(any(rank.exitcode != 0 for rank in ranks))


if __name__ == "__main__":
    _main(int(sys.argv[1]), Path(sys.argv[2]))
