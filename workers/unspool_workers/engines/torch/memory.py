"""Measuring a device's free memory, and allocating the cache's tensors."""

import math
import mmap
import os
from contextlib import suppress
from pathlib import Path

import torch

# Where each version of control groups is mounted, and its files for the limit and the use.
_CONTROL_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def allocate(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """An uninitialised tensor. On a CPU, a large one goes back to the system when it is freed.

    The C allocator would keep it, and a cache that keeps changing its shapes would then take much
    more memory than it holds.
    """
    size = math.prod(shape) * like.element_size()
    if not like.is_cpu or size < 1 << 20:
        return like.new_empty(shape)
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=like.dtype).view(shape)


def default_budget(device: torch.device, spare_bytes: int) -> int:
    """The cache's share of what the weights leave. The rest is for a step, and other programs."""
    return int(spare_bytes * (0.8 if device.type in ("cuda", "xpu") else 0.5))


def free_bytes(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        return int(getattr(torch, device.type).mem_get_info(device)[0])
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return free_host_bytes()


def free_host_bytes(root: Path = Path("/")) -> int:
    """What this process can take before the system, or its container, would kill it."""
    try:
        free = _field(root / "proc/meminfo", "MemAvailable:") * 1024
    except (OSError, LookupError):  # not Linux, so assume that half is in use
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _CONTROL_GROUPS:
                mount, limit, used = _CONTROL_GROUPS[controller]
                own = Path(path.lstrip("/"))
                for folder in (root / mount / each for each in (own, *own.parents)):
                    with suppress(OSError, LookupError, ValueError):  # the limit may be "max"
                        most = int((folder / limit).read_text())
                        free = min(free, most - _field(folder / "memory.stat", used))
    return free


def _field(file: Path, name: str) -> int:
    return int(dict(line.split()[:2] for line in file.read_text().splitlines())[name])
