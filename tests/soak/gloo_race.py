"""Tells whether torch still corrupts its heap in coalesced collectives: `python -m tests.soak.gloo_race [SECONDS]`.

A gloo group has two worker threads. After each collective, `ProcessGroupGloo::runLoop` assigns its name to the group's
`lastCompletedWorkName` without a lock. A name of more than 15 letters, such as ALLGATHER_COALESCED, is on the heap, so
two workers that finish together both free the old one. The short names of the plain collectives are stored in place.
`DTensor.full_tensor` uses a coalesced one, and that is why `framework/parallel/fsdp.py` does without it.

With many collectives in flight, one process shows the fault within seconds. It needs glibc, and both workers must run
at the same moment, so a process that lasts proves little unless two cores were free for it.
"""

import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist

HEAP_CHECKS = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3", "MALLOC_PERTURB_": "165"}
IN_FLIGHT = 64


def gather_for(seconds, kind):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = dist.group.WORLD
    sent = torch.ones(1)
    outputs = [torch.empty(1) for _ in range(IN_FLIGHT)]
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if kind == "coalesced":
            works = [group.allgather_into_tensor_coalesced([output], [sent]) for output in outputs]
        else:
            works = [group.allgather([[output]], [sent]) for output in outputs]
        for work in works:
            work.wait()
    dist.destroy_process_group()


def compare(seconds):
    """Try both kinds, each in a process of its own. Return whether the plain one, which we rely on, was sound."""
    statuses = {}
    for kind in ("coalesced", "plain"):
        command = [sys.executable, __file__, str(seconds), kind]
        statuses[kind] = subprocess.run(command, env=os.environ | HEAP_CHECKS, check=False).returncode
        outcome = f"died with status {statuses[kind]}" if statuses[kind] else f"lasted {seconds:g} s"
        print(f"\ntorch {torch.__version__}, {kind} all-gathers: {outcome}", flush=True)
    return statuses["plain"] == 0


if __name__ == "__main__":
    limit = float(sys.argv[1]) if sys.argv[1:] else 30.0
    if sys.argv[2:]:
        gather_for(limit, sys.argv[2])
    else:
        sys.exit(not compare(limit))
