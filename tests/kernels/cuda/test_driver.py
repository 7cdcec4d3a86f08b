"""A GPU that is present but can't be used. The host's files and torch's CUDA calls are stand-ins."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

from kvferry.cluster import inventory
from kvferry.cluster.config import PoolSettings
from kvferry.deployments.cli import main
from kvferry.deployments.commands import doctor, doctor_child
from kvferry.engine import LLM, ConfigError
from kvferry.kernels import driver, nvml, registry
from kvferry.kernels.cuda import gpus
from kvferry.kernels.platforms import choose_platform
from kvferry.kernels.registry import Gpu
from support.models import tiny
from support.servers import ROOT

MODULE = (
    "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build\nGCC version:  gcc version 12.2.0 \n"
)
# What is wrong with each host, and what must be said of it.
UNUSABLE = [
    pytest.param(
        {"version": "550.54.15", "starts": False},
        "CUDA 13.0, which needs NVIDIA driver 580 or newer, and this host has 550.54.15. Update the driver",
        id="old driver",
    ),
    pytest.param(
        {"version": "470.82", "cuda": "12.8", "starts": False}, "driver 525 or newer.* has 470.82", id="older driver"
    ),
    pytest.param({"version": None, "starts": False}, "580 or newer, and no driver is loaded. Install", id="no driver"),
    pytest.param({"cuda": None, "starts": False}, "no CUDA support. Install one that has", id="torch for the CPU"),
    pytest.param({"starts": False}, r"CUDA can't start \(Error 802\). Check nvidia-smi", id="another fault"),
    pytest.param({"capability": (7, 0)}, "capability 7.5 and up, and the card has 7.0. Install", id="old card"),
]


def auto():
    return choose_platform("auto", "auto").name


def auto_on_cluster():
    return inventory.platform_for(PoolSettings()).name


def no_nvml():
    raise nvml.NoDriver("nvidia-ml-py can't be imported")


@pytest.fixture
def host(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def arrange(version="580.65.06", cuda="13.0", starts=True, capability=(9, 0), ours=True, pci_class="0x030200"):
        def get_device_properties(_):
            if not starts:
                raise RuntimeError("Error 802")
            return SimpleNamespace(name="card", major=capability[0], minor=capability[1], total_memory=1 << 30)

        write("sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n")
        write("sys/bus/pci/devices/0000:01:00.0/class", f"{pci_class}\n")
        if version:
            write("proc/driver/nvidia/version", MODULE.format(version))
            write("dev/nvidia0" if ours else "dev/null", "")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
        # As in torch, the count comes from NVML, and so includes a GPU that CUDA can't start on.
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(cuda and version and ours)))
        monkeypatch.setattr(torch.cuda, "get_device_properties", get_device_properties)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])

    monkeypatch.setattr(driver, "ROOT", tmp_path)
    monkeypatch.setattr(nvml, "list_gpus", no_nvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return arrange


@pytest.fixture
def cluster(monkeypatch):
    def arrange(**counts):
        """By node. This process is on the one named `here`."""
        nodes = [{"Alive": True, "NodeID": name, "Resources": {"GPU": count}} for name, count in counts.items()]
        monkeypatch.setattr(inventory.ray, "nodes", lambda: nodes)
        monkeypatch.setattr(inventory.ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "here"))

    return arrange


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("facts", "said"), UNUSABLE)
def test_asking_for_cuda_is_an_error_with_the_cause_and_the_remedy(host, facts, said, ranks):
    model = tiny("llama")
    host(**facts)
    with pytest.raises(ConfigError, match=f"device 'cuda' can't use the GPU: .*{said}"):
        LLM(model, skip_tokenizer_init=True, device="cuda", tensor_parallel_size=ranks)


@pytest.mark.parametrize(("facts", "said"), UNUSABLE)
def test_auto_passes_over_the_gpu_with_a_warning(host, caplog, facts, said):
    host(**facts)
    assert auto() == "cpu"
    (record,) = caplog.records
    assert record.levelname == "WARNING" and re.search(f"leaving the GPU unused: .*{said}", record.getMessage())


@pytest.mark.parametrize("counted", [0, 1], ids=["Ray misses it", "Ray counts it"])
@pytest.mark.parametrize(("facts", "said"), UNUSABLE)
def test_a_server_on_one_node_passes_over_the_gpu_with_a_warning(host, cluster, caplog, facts, said, counted):
    host(**facts)
    cluster(here=counted, other=0)
    assert auto_on_cluster() == "cpu"
    (message,) = caplog.messages
    assert re.search(said, message)


def test_a_server_leaves_the_gpus_of_other_nodes_to_their_replicas(host, cluster, caplog):
    host(cuda=None, starts=False)
    cluster(here=1, other=1)
    assert (auto_on_cluster(), caplog.messages) == ("cuda", [])


@pytest.mark.parametrize("version", ["580.65.06", "550.54.15"], ids=["new driver", "compatibility package"])
def test_a_gpu_that_works_is_taken_whatever_its_drivers_version(host, cluster, caplog, version):
    host(version=version)
    cluster(here=1)
    assert (auto(), auto_on_cluster(), caplog.messages) == ("cuda", "cuda", [])
    assert gpus.describe_gpu(0) == Gpu("card", (9, 0), 1 << 30, version)


@pytest.mark.parametrize(
    ("facts", "visible"),
    [({"ours": False}, "0"), ({"version": None, "pci_class": "0x060400"}, "0"), ({}, ""), ({}, "-1")],
    ids=["another container's", "a PCI bridge", "hidden", "hidden by -1"],
)
def test_no_gpu_is_no_warning(host, monkeypatch, caplog, facts, visible):
    host(cuda=None, starts=False, **facts)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (auto(), caplog.messages) == ("cpu", [])


def test_nvml_finds_a_gpu_and_its_driver_where_the_host_has_no_such_files(host, monkeypatch):
    host(version=None, pci_class="", starts=False)
    monkeypatch.setattr(nvml, "list_gpus", lambda: [Gpu("card", (9, 0), 1 << 30, "572.16")])
    assert "this host has 572.16" in gpus.gpu_problem()


def test_the_doctor_names_the_driver_that_torch_needs(host, tmp_path, monkeypatch, capsys):
    host(version="550.54.15", starts=False)
    monkeypatch.setattr(doctor.verdicts, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(doctor, "_ask_child", lambda _: doctor_child.gpu())
    assert main(["doctor", "--device", "cuda"]) == 1
    table = capsys.readouterr().out
    assert "CUDA      torch is built for CUDA 13.0, which needs NVIDIA driver 580 or newer\n" in table
    assert re.search(r"triton +cuda +unavailable.*\n.*this host has 550.54.15. Update the driver", table)
    main(["doctor", "--device", "cuda", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["cuda_version"], report["driver_needed"]) == ("13.0", 580)
    assert "550.54.15" in report["cuda_problem"]


def test_every_printed_and_documented_install_of_kvferry_is_pinned():
    printed = {each.install for each in registry.BUILT_IN if each.install.startswith("pip")}
    pages = "\n".join((ROOT / name).read_text() for name in ("README.md", "docs/backends.md", "docs/neuron.md"))
    documented = set(re.findall(r"pip install [^`\n]*", pages))
    assert {each.install for each in registry.BUILT_IN if each.device == "cuda" and each.install} <= documented
    assert [command for command in printed | documented if not re.match(r"pip install -c \S+\.txt ", command)] == []
