"""Raise MemoryError for an array that exceeds a memory limit, before the system starts to swap."""

import os
import re
from collections.abc import Iterator
from importlib import import_module
from math import prod
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")

# Smaller requests skip the check, so reading the limits costs little relative to writing the array.
_MIN_CHECKED_BYTES = 2**24


def _read_system_file(path: Path) -> str:
    """Return the text of a procfs or cgroupfs file, or "" if it is absent or unreadable."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _parse_mount_path(field: str) -> str:
    """Decode the octal escapes of a path in mountinfo."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _find_cgroup_directories() -> Iterator[Path]:
    """Yield the directories of this process's memory cgroups, v1 and v2, and of their visible ancestors."""
    memberships = _read_system_file(_PROCESS_DIRECTORY / "cgroup")
    cgroup_paths = {}
    for controllers, path in re.findall(r"(?m)^\d+:([^:\n]*):(.*)$", memberships):
        if not controllers:
            cgroup_paths["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            cgroup_paths["cgroup"] = PurePosixPath(path)

    mounts = _read_system_file(_PROCESS_DIRECTORY / "mountinfo")
    mount_pattern = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root_field, mount_field, filesystem, options in re.findall(mount_pattern, mounts):
        if filesystem not in cgroup_paths:
            continue
        if filesystem == "cgroup" and "memory" not in options.split(","):
            continue
        # In a container, the mount's root can be a descendant of the hierarchy's root.
        root = _parse_mount_path(root_field)
        path = cgroup_paths[filesystem]
        relative_path = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
        for ancestor in (relative_path, *relative_path.parents):
            yield Path(_parse_mount_path(mount_field), ancestor)


def _read_cgroup_limits() -> Iterator[tuple[int, str]]:
    """Yield each cgroup memory limit in bytes, with its description."""
    for directory in _find_cgroup_directories():
        limits = [_read_system_file(directory / name) for name in ("memory.max", "memory.limit_in_bytes")]
        # In v1, this statistic includes the ancestors outside the mount.
        limits += re.findall(r"hierarchical_memory_limit (\d+)", _read_system_file(directory / "memory.stat"))
        for limit in limits:
            if limit.strip().isdecimal():
                yield int(limit), "the cgroup memory limit is"


def _read_resource_limits() -> Iterator[tuple[int, str]]:
    """Yield the bytes that remain under each address-space limit, with its description."""
    resource = import_module("resource")  # A top-level import would fail on Windows.
    for name, usage_field in (("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")):
        if not hasattr(resource, name):
            continue
        soft_limit, _ = resource.getrlimit(getattr(resource, name))
        if soft_limit == resource.RLIM_INFINITY:
            continue
        usage = re.search(rf"{usage_field}:\s*(\d+) kB", _read_system_file(_PROCESS_DIRECTORY / "status"))
        used_bytes = 1024 * int(usage[1]) if usage else 0
        yield max(soft_limit - used_bytes, 0), f"{name} leaves"


def _format_bytes(byte_count: int) -> str:
    if byte_count < 10**10:
        return f"{byte_count / 1e6:,.0f} MB"
    return f"{byte_count / 1e9:,.0f} GB"


def require_memory(shape: tuple[int, ...], advice: str) -> None:
    """Raise MemoryError, with `advice`, if a float64 array of `shape` exceeds a memory limit.

    The limits are the physical memory, those of the cgroup and its ancestors, RLIMIT_AS and RLIMIT_DATA.
    """
    if not hasattr(os, "sysconf"):  # Windows does not overcommit, so the allocation itself fails at once.
        return
    required_bytes = 8 * prod(map(int, shape))
    if required_bytes < _MIN_CHECKED_BYTES:
        return
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [(physical_bytes, "this machine has"), *_read_cgroup_limits(), *_read_resource_limits()]
    limit, description = min(limits)
    if required_bytes > limit:
        formatted_shape = " x ".join(map(str, shape))
        raise MemoryError(
            f"{formatted_shape} numbers need {_format_bytes(required_bytes)}, "
            f"and {description} {_format_bytes(limit)}; {advice}"
        )
