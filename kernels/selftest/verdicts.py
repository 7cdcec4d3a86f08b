"""Remembers on disk how each self-test ended, by device, versions and shape."""

import contextlib
import hashlib
import json
import platform
import shutil
import sys
import time
from functools import cache
from importlib import metadata
from pathlib import Path

from kvferry.kernels.host import cache_folder, processor, save_to_cache, source_digest
from kvferry.kernels.selftest.process import SelfTest, first_failure

FAILURE_SECONDS = 3600  # a failure may have been a full GPU or a busy host, so it is soon tried again


def failure_of(test: SelfTest, retry: bool = False) -> str | None:
    """None if it passes. `retry` doesn't trust a remembered failure."""
    path = _folder() / f"{_key(test)}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if (known := json.loads(path.read_text())["failure"]) is None:
            return None
        if not retry and time.time() - path.stat().st_mtime < FAILURE_SECONDS:
            return f"{known} (on an earlier start; `kvferry doctor` tests it afresh)"
    failure = first_failure(test)
    verdict = str(failure) if failure else None
    record = {"backend": test.candidate.name, "needs": repr(test.needs), "failure": verdict}
    save_to_cache(path, json.dumps(record).encode())
    return verdict


def forget_all() -> None:
    shutil.rmtree(_folder(), ignore_errors=True)


def _folder() -> Path:
    return cache_folder() / "verdicts"


def _key(test: SelfTest) -> str:
    candidate = test.candidate
    for_options = (package for each in candidate.options if each.name in test.options for package in each.packages)
    packages = [_installation(package, tuple(sys.path)) for package in ("torch", *candidate.packages, *for_options)]
    software = (source_digest(), platform.python_version(), packages)
    subject = (candidate.name, candidate.opener, test.options, test.checks, test.needs)
    return hashlib.sha256(repr((subject, software, test.gpu or processor())).encode()).hexdigest()[:32]


@cache
def _installation(package: str, _path: tuple[str, ...]) -> str:
    """Its version and its list of files, which tells two builds of one version apart."""
    try:
        distribution = metadata.distribution(package)
    except metadata.PackageNotFoundError:  # on the path, but not installed
        return package
    files = hashlib.sha256((distribution.read_text("RECORD") or "").encode()).hexdigest()
    return f"{package} {distribution.version} {files}"
