import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvferry.cluster.tiers.storage import DiskTier, HostTier, Tiers

MODEL, OTHER = bytes(32), bytes([1] * 32)
NAMES = [(number % 2, bytes([number] * 32)) for number in range(6)]
UNITS = [(name, bytes([number]) * 100) for number, name in enumerate(NAMES)]


def tiers(folder, host=0, disk=1000, model=MODEL):
    return Tiers(HostTier(host), DiskTier(folder, model, disk))


def test_each_tier_keeps_the_recently_used_within_its_budget(tmp_path):
    both = tiers(tmp_path, host=250, disk=400)
    both.put(UNITS[:4])
    assert both.get(NAMES[:1]) == [UNITS[0][1]]
    both.put(UNITS[4:])
    assert list(both.host.units) == NAMES[4:]
    assert both.names() == {NAMES[0], *NAMES[3:]}
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.kvu")) == 400
    assert list(map(set, both.take_changes())) == [both.names(), set(NAMES[1:3])]
    assert both.get(NAMES[:2]) == []


def test_a_unit_larger_than_the_host_tier_evicts_nothing_from_it(tmp_path):
    both = tiers(tmp_path, host=250)
    both.put([*UNITS[:2], (NAMES[2], bytes(300))])
    assert list(both.host.units) == NAMES[:2] and both.names() == set(NAMES[:3])


def test_the_disk_tier_outlasts_a_restart_and_keeps_models_apart(tmp_path):
    tiers(tmp_path).put(UNITS)
    assert tiers(tmp_path, model=OTHER, disk=1).names() == set()
    assert tiers(tmp_path).get(NAMES) == [unit for _, unit in UNITS]
    assert len(tiers(tmp_path, disk=250).names()) == len(list(tmp_path.rglob("*.kvu"))) == 2


def test_folder_version_1_is_as_documented_and_other_files_are_left_alone(tmp_path):
    folder = tmp_path / "v1" / MODEL.hex()
    folder.mkdir(parents=True)
    for name in (f"{'07' * 32}-3.kvu", "notes.txt", "x.123.partial"):
        (folder / name).write_bytes(b"unit")
    assert tiers(tmp_path).get([(3, bytes([7] * 32))]) == [b"unit"]
    assert sorted(path.suffix for path in folder.iterdir()) == [".kvu", ".txt"]


def test_a_file_that_has_gone_is_a_logged_miss(tmp_path, caplog):
    both = tiers(tmp_path)
    both.put(UNITS[:1])
    next(tmp_path.rglob("*.kvu")).unlink()
    assert both.get(NAMES[:1]) == [] and both.take_changes() == ([], NAMES[:1])
    assert "counts as a miss" in caplog.text


@pytest.mark.parametrize("noticed_by", ["a read", "a check", "a check after a write"])
@pytest.mark.parametrize("kept", [0, 1])
def test_all_the_files_that_have_gone_are_forgotten_at_once(tmp_path, noticed_by, kept):
    both = tiers(tmp_path / "cache")
    both.put(UNITS[:5])
    both.check_disk()
    both.take_changes()
    for path in sorted(tmp_path.rglob("*.kvu"))[kept:]:
        path.unlink()
    if kept:
        os.utime(both.disk.folder, (0, 0))  # the clock may not have ticked since the last write
    else:
        shutil.rmtree(tmp_path / "cache")
    written = UNITS[5:] if "write" in noticed_by else []
    both.put(written)
    both.get(NAMES[4:5]) if noticed_by == "a read" else both.check_disk()
    assert set(both.take_changes()[1]) == set(NAMES[kept:5])
    assert both.sizes()["disk_bytes"] == 100 * len(both.names()) == 100 * (kept + len(written))
    both.put(UNITS)
    assert both.get(NAMES) == [unit for _, unit in UNITS]


def test_the_tiers_own_writes_do_not_make_it_list_its_folder(tmp_path, monkeypatch):
    both = tiers(tmp_path, disk=250)
    both.check_disk()
    both.put(UNITS)
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda _: pytest.fail("It was listed."))
        both.check_disk()


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "fault", [(Path, "write_bytes", no_space), (shutil, "disk_usage", lambda _: SimpleNamespace(free=9))]
)
def test_a_full_disk_costs_only_the_cache(tmp_path, monkeypatch, caplog, fault):
    both = tiers(tmp_path, host=200)
    with monkeypatch.context() as patch:
        patch.setattr(*fault)
        both.put(UNITS[:5])
    assert both.names() == set(NAMES[3:5]) and caplog.text.count("can't write") == 1
    both.put(UNITS[5:])
    assert tiers(tmp_path).names() == {NAMES[5]}


def test_the_disk_tier_recovers_when_its_folder_is_deleted(tmp_path):
    both = tiers(tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    both.put(UNITS[:1])
    assert both.get(NAMES[:1]) == [UNITS[0][1]]
