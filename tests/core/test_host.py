"""What a run learns about the machine that it is on: a container's memory, and an accelerator that it cannot use."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from framework.core.runtime import cgroups
from framework.core.runtime.device import pick_runtime
from framework.core.runtime.host_memory import free_host_memory

GIB = 2**30
HOST = 500 * GIB
# Version 1 has no word for the lack of a limit.
UNLIMITED = 9223372036854771712


def version_1(limit, used, inherited=UNLIMITED):
    statistics = f"rss 4096\nhierarchical_memory_limit {min(limit, inherited)}\n"
    statistics += f"total_cache {7 * GIB}\ntotal_rss {used - GIB}\ntotal_shmem {GIB}\n"
    return {"memory.limit_in_bytes": limit, "memory.stat": statistics}


def version_2(limit, used):
    return {"memory.max": limit, "memory.stat": f"anon {used - GIB}\nfile {7 * GIB}\nshmem {GIB}\n"}


V1 = "cgroup cgroup rw,memory"
V2 = "cgroup2 cgroup2 rw,nsdelegate"
# Each has the process's membership, the group that is mounted, the file system, the groups' files and the bytes left.
MACHINES = {
    "docker v1": ("4:memory:/docker/ab", "/docker/ab", V1, {".": version_1(16 * GIB, 3 * GIB)}, 13 * GIB),
    "kubernetes v1, with a limit on the pod": (
        "4:memory:/kubepods/pod/ab",
        "/kubepods/pod/ab",
        V1,
        {".": version_1(UNLIMITED, 3 * GIB, inherited=8 * GIB)},
        5 * GIB,
    ),
    "slurm v1, with a sibling step": (
        "7:cpu,cpuacct:/\n4:memory:/job/step\n0::/",
        "/",
        V1,
        {
            ".": version_1(UNLIMITED, 90 * GIB),
            "job": version_1(32 * GIB, 20 * GIB),
            "job/step": version_1(UNLIMITED, 2 * GIB, inherited=32 * GIB),
        },
        12 * GIB,
    ),
    "docker v2": ("0::/", "/", V2, {".": version_2(16 * GIB, 3 * GIB)}, 13 * GIB),
    "slurm v2": (
        "0::/job/step/task",
        "/",
        V2,
        {"job": version_2(32 * GIB, 20 * GIB), "job/step": version_2(16 * GIB, 2 * GIB), "job/step/task": {}},
        12 * GIB,
    ),
    "no limit v1": ("4:memory:/user", "/", V1, {"user": version_1(UNLIMITED, 3 * GIB)}, HOST),
    "no limit v2": ("0::/user", "/", V2, {"user": version_2("max", 3 * GIB)}, HOST),
    "over its limit": ("0::/", "/", V2, {".": version_2(2 * GIB, 3 * GIB)}, 0),
}


@pytest.fixture
def process_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS_FOLDER", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    return tmp_path


@pytest.mark.parametrize("machine", MACHINES)
def test_free_memory_is_what_the_tightest_cgroup_leaves(machine, process_folder):
    membership, mounted, file_system, groups, expected = MACHINES[machine]
    mount_point = process_folder / "mount"
    (process_folder / "cgroup").write_text(f"{membership}\n")
    (process_folder / "mountinfo").write_text(
        "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
        "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        f"40 36 0:36 {mounted} {mount_point} ro,nosuid master:9 - {file_system}\n"
    )
    for group, files in groups.items():
        Path(mount_point, group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            Path(mount_point, group, name).write_text(f"{content}".strip() + "\n")
    assert free_host_memory() == expected


@pytest.mark.usefixtures("process_folder")
def test_a_system_without_cgroups_has_the_hosts_memory():
    assert free_host_memory() == HOST


@pytest.mark.parametrize(
    ("found", "reason"),
    [
        (None, "torch finds no accelerator"),
        ("mps", "Espalier runs on CUDA and Ascend, and cannot use this Mac's GPU"),
        ("xpu", "Espalier runs on CUDA and Ascend, and cannot use the xpu device"),
    ],
)
def test_a_run_on_the_cpu_says_truly_why(found, reason, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: found and torch.device(found))
    runtime = pick_runtime("auto", "fp32")
    assert (runtime.device.type, runtime.device_reason) == ("cpu", reason)
