"""The memory that is left on the host, under cgroups as Docker, systemd and Slurm lay them out."""

from types import SimpleNamespace

import pytest

from leanstep._torch import host_memory

MACHINE = 10**12


def version_2(limit, usage, cache=0):
    stat = f"anon {usage - cache}\nactive_file {cache // 4}\ninactive_file {cache - cache // 4}\n"
    return {"memory.max": limit, "memory.current": usage, "memory.stat": stat}


def version_1(limit, usage, cache=0):
    stat = f"inactive_file 1\ntotal_inactive_file {cache}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}


@pytest.mark.parametrize(
    ("memberships", "groups", "expected"),
    [
        (None, {}, MACHINE),
        ("0::/", {"": version_2("max", 500)}, MACHINE),
        ("0::/", {"": version_2(1000, 700, cache=400)}, 700),
        ("0::/job/step", {"job": version_2(1000, 900), "job/step": version_2(5000, 100)}, 100),
        ("0::/job/step", {"job": version_2("max", 900), "job/step": version_2(500, 100)}, 400),
        ("3:cpu,cpuacct:/x\n2:memory:/docker/abc", {"memory": version_1(1000, 600, 50)}, 450),
        ("2:memory:/", {"memory": version_1(2**63 - 4096, 600)}, MACHINE),
    ],
    ids=["no cgroups", "no limit", "cached files", "a parent", "a leaf", "Docker, v1", "v1, none"],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, memberships, groups, expected):
    if memberships:
        (tmp_path / "cgroup").write_text(f"{memberships}\n")
    for name, files in groups.items():
        (folder := tmp_path / "groups" / name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (folder / file).write_text(f"{content}".rstrip() + "\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path / "groups")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=MACHINE))
    assert host_memory.available_bytes() == expected
