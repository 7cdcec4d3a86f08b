import functools

import pytest

from kvferry.kernels import contract, devices, host


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The root folder of a host with 64 cores."""
    monkeypatch.setattr(host, "allowed_cores", lambda: set(range(64)))

    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


def version_2(limit, folder="pod/app"):
    return {"proc/self/cgroup": "0::/pod/app\n", f"sys/fs/cgroup/{folder}/cpu.max": f"{limit} 100000\n"}


def version_1(limit):
    return {
        "proc/self/cgroup": "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": f"{limit}\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        (version_2(200000), 2),
        (version_2(200000, folder="pod"), 2),
        (version_2(50000), 1),
        (version_2("max"), 64),
        (version_1(200000), 2),
        (version_1(-1), 64),
        ({}, 64),
    ],
)
def test_a_cpu_quota_limits_the_cores(machine, files, cores):
    assert host.usable_cores(machine(files)) == cores


def test_a_two_cpu_quota_on_a_large_host_gives_two_threads(machine, monkeypatch):
    monkeypatch.setattr(contract, "usable_cores", functools.partial(host.usable_cores, machine(version_2(200000))))
    assert devices.open_backend("cpu").threads == 2


def test_a_memory_limit_is_respected(machine):
    assert host.usable_memory(machine({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "4096\n"})) == 4096


def test_numa_nodes_list_only_allowed_cores(machine):
    lists = {0: "0-1,62-65", 1: "2,3", 2: "70-80", 10: "9"}
    root = machine({f"sys/devices/system/node/node{node}/cpulist": f"{cores}\n" for node, cores in lists.items()})
    assert host.numa_nodes(root) == [{0, 1, 62, 63}, {2, 3}, {9}]
