"""The limits that `require_memory` reads."""

import os
import sys

import pytest

from kernels.runtime import memory

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs procfs")


@requires_linux
@pytest.mark.parametrize(
    ("membership", "mount_root", "filesystem", "files"),
    [
        ("0::/a/b", "/", "cgroup2 cgroup2 rw", {"a/b/memory.max": "100000000\n"}),
        ("0::/a/b", "/", "cgroup2 cgroup2 rw", {"a/b/memory.max": "max\n", "a/memory.max": "100000000\n"}),
        ("0::/", "/", "cgroup2 none rw", {"memory.max": "100000000\n"}),
        ("4:cpu,memory:/a/b", "/", "cgroup cgroup rw,cpu,memory", {"a/memory.limit_in_bytes": "100000000\n"}),
        ("4:memory:/a/b", "/a", "cgroup cgroup rw,memory", {"b/memory.limit_in_bytes": "100000000\n"}),
        (
            "4:memory:/a",
            "/a",
            "cgroup cgroup rw,memory",
            {"memory.stat": "hierarchical_memory_limit 100000000"},
        ),
    ],
)
def test_cgroup_limit_is_enforced(membership, mount_root, filesystem, files, tmp_path, monkeypatch):
    mount_point = tmp_path / "cgroup mount"
    for name, text in files.items():
        (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_point / name).write_text(text)
    escaped_mount_point = str(mount_point).replace(" ", r"\040")
    (tmp_path / "cgroup").write_text(f"9:pids:/other\n{membership}\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {mount_root} {escaped_mount_point} rw - {filesystem}\n")
    monkeypatch.setattr(memory, "_PROCESS_DIRECTORY", tmp_path)
    memory.require_memory((10**7,), "advice")
    with pytest.raises(MemoryError, match="160 MB, and the cgroup memory limit is 100 MB; advice"):
        memory.require_memory((2, 10**7), "advice")


@requires_linux
@pytest.mark.parametrize(("name", "usage_field"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_resource_limit_is_enforced_net_of_current_usage(name, usage_field, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    limits = {getattr(resource, name): 300_000 * 1024}
    (tmp_path / "status").write_text(f"{usage_field}:\t  200000 kB\n")
    monkeypatch.setattr(memory, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda key: (limits.get(key, resource.RLIM_INFINITY),) * 2)
    memory.require_memory((10**7,), "advice")
    with pytest.raises(MemoryError, match=f"{name} leaves 102 MB"):
        memory.require_memory((2, 10**7), "advice")


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="needs POSIX")
def test_physical_memory_is_the_limit_without_procfs(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROCESS_DIRECTORY", tmp_path)
    with pytest.raises(MemoryError, match="8,000,000 GB"):
        memory.require_memory((10**15,), "advice")
