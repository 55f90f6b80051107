import os

import pytest

from moetune._runner.cpus import usable_cpus

V1 = "4:cpu,cpuacct:/pod\n3:cpuset:/\n"


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "400000 100000"}, 4),
        ("0::/\n", {"cpu.max": "max 100000"}, 64),
        ("0::/\n", {"cpu.max": "50000 100000"}, 1),
        ("0::/\n", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/c\n", {"pod/c/cpu.max": "max 100000", "pod/cpu.max": "800000 100000"}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "-1", "cpu/pod/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_the_pods_limit_counts_and_not_the_nodes_size(
    tmp_path, monkeypatch, cgroup, files, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    tree = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{n}": t for n, t in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == expected
