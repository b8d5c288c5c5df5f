import os

import pytest

from blazarr.config import Settings
from blazarr.engine import cores

resource = pytest.importorskip("resource")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the thread count on 128 cores, under some files of cgroups and some ulimits."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(128), raising=False)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", str(tmp_path / "self"))
    monkeypatch.setattr(cores, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr(cores, "_cpu_quota", cores._cpu_quota.__wrapped__)

    def count(files, limits):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, -1), -1))
        return cores.thread_count(Settings())

    return count


def version_one(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 128),
        ({"cpu.max": "150000 100000"}, 2),
        ({"self": "0::/", "cpu.max": "max 100000"}, 128),
        ({"self": "0::/a/b", "a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ({"self": "0::/a/b", "a/cpu.max": "900000 100000", "a/b/cpu.max": "4000 1000"}, 4),
        ({"self": "3:cpuset:/\n2:cpu,cpuacct:/docker/id"} | version_one("cpu", "500000"), 5),
        ({"self": "2:cpu:/job"} | version_one("cpu", "-1") | version_one("cpu/job", "50000"), 1),
        ({"self": "2:cpuset:/job"} | version_one("cpu/job", "50000"), 128),
    ],
)
def test_threads_stay_within_the_tightest_quota(machine, files, expected):
    assert machine(files, {}) == expected


@pytest.mark.parametrize(
    ("name", "limit", "expected"),
    [("AS", 4 << 30, 14), ("AS", 1 << 20, 1), ("NOFILE", 256, 64), ("NOFILE", 1024, 128)],
)
def test_threads_stay_within_ulimits_unless_they_are_set(machine, name, limit, expected):
    assert machine({}, {getattr(resource, f"RLIMIT_{name}"): limit}) == expected
    assert cores.thread_count(Settings(max_workers=200)) == 200
