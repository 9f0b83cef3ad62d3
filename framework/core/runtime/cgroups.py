"""Reads the memory limits that Linux's control groups put on this process, as containers and Slurm jobs do."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROCESS_FOLDER = Path("/proc/self")


def memory_left() -> int | None:
    """Return the bytes that the tightest limit leaves, or None if there is no limit to read.

    Limits nest, and each is compared with what its own group uses. Cached files do not count as used, since the kernel
    drops them before it kills a process.
    """
    left = []
    for folder, is_version_2 in _groups():
        # A group may have no memory controller, or the word "max" for its limit.
        with suppress(KeyError, OSError, ValueError):
            left.append(_left_in(folder, is_version_2))
    return max(0, min(left)) if left else None


def _left_in(folder: Path, is_version_2: bool) -> int:
    lines = (folder / "memory.stat").read_text().splitlines()
    statistics = {name: int(value) for name, value in map(str.split, lines)}
    if is_version_2:
        return int((folder / "memory.max").read_text()) - statistics["anon"] - statistics.get("shmem", 0)
    limit = int((folder / "memory.limit_in_bytes").read_text())
    # This one includes the groups above a container's own, which it cannot see.
    limit = min(limit, statistics.get("hierarchical_memory_limit", limit))
    return limit - statistics["total_rss"] - statistics.get("total_shmem", 0)


def _groups() -> Iterator[tuple[Path, bool]]:
    """Yield the folder of this process's group and of each visible one above it, and whether it is of version 2."""
    try:
        memberships = [line.split(":", 2) for line in (PROCESS_FOLDER / "cgroup").read_text().splitlines()]
        mounts = (PROCESS_FOLDER / "mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return
    own_groups = {controller: path for _, controllers, path in memberships for controller in controllers.split(",")}
    for mount in mounts:
        place, _, file_system = mount.partition(" - ")
        is_version_2 = file_system.startswith("cgroup2 ")
        has_memory = file_system.startswith("cgroup ") and "memory" in file_system.split()[-1].split(",")
        if not (is_version_2 or has_memory):
            continue
        mounted_group, mount_point = place.split()[3:5]
        # Version 2 has one hierarchy, which is listed without a controller's name.
        own = PurePosixPath(own_groups.get("" if is_version_2 else "memory", "/"))
        # A container may see its own group at the mount point, and yet be told that group's name on the host.
        below = own.relative_to(mounted_group) if own.is_relative_to(mounted_group) else PurePosixPath()
        for group in (below, *below.parents):
            yield Path(mount_point, group), is_version_2
