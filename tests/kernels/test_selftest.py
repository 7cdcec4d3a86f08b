import logging
import os
import re
import time
from dataclasses import replace

import psutil
import pytest

from kvferry.engine import LLM, ConfigError
from kvferry.kernels import registry
from kvferry.kernels.registry import Gpu, Needs
from kvferry.kernels.selftest import verdicts
from kvferry.kernels.selftest.process import Failure, SelfTest
from support import plugins
from support.models import greedy, judge, largest_error, random_prompt, tiny

SETTINGS = {"skip_tokenizer_init": True, "num_kv_blocks": 64, "max_model_len": 128}


@pytest.fixture(scope="module")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def register(tmp_path, monkeypatch, cache_folder):
    monkeypatch.setenv("KVFERRY_CACHE_DIR", str(cache_folder))
    return lambda *names: monkeypatch.syspath_prepend(plugins.register(tmp_path, *names))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("fault", plugins.COMPLAINTS)
def test_a_broken_kernel_is_replaced_by_the_next_which_serves_cached_prefixes(register, caplog, fault):
    register(fault)
    before = set(psutil.Process().children())
    with LLM(tiny("llama"), **SETTINGS) as llm:
        (line,) = warnings(caplog)
        assert re.search(plugins.COMPLAINTS[fault], line)
        assert llm.engine.executor.runner.backend.name == "cpu"
        assert set(psutil.Process().children()) <= before
        for _ in range(2):
            (output,) = llm.generate(random_prompt(40), greedy(4), use_tqdm=False)
        assert llm.counters.cached_tokens == 32
        assert largest_error(judge(tiny("llama")), output) < 1e-4


def test_a_broken_kernel_that_was_named_is_an_error(register):
    register("UNLOADABLE")
    with pytest.raises(ConfigError, match=r"'unloadable' can't be used.*No module named 'kvferry_compiled_ops'.*auto"):
        LLM(tiny("llama"), attention_backend="unloadable", **SETTINGS)


def test_a_missing_library_is_passed_over_with_its_install_command(register, caplog):
    register("ABSENT")
    with caplog.at_level(logging.INFO, "kvferry"):
        LLM(tiny("llama"), **SETTINGS).close()
    assert "'absent': kvferry-compiled-ops is not installed (pip install ./ops)" in caplog.text
    with pytest.raises(ConfigError, match=r"pip install \./ops"):
        LLM(tiny("llama"), attention_backend="absent", **SETTINGS)


@pytest.mark.slow
def test_a_speed_up_that_fails_is_left_off_and_its_kernel_kept(register, caplog):
    register("WRONG_GRAPHS")
    with LLM(tiny("llama"), **SETTINGS) as llm:
        (line,) = warnings(caplog)
        assert "'graphs' failed its self-test: capture gave wrong numbers" in line
        backend = llm.engine.executor.runner.backend
        assert (backend.name, backend.options) == ("wrong-graphs", set())
        (output,) = llm.generate(random_prompt(20), greedy(4), use_tqdm=False)
        assert largest_error(judge(tiny("llama")), output) < 1e-4


def test_a_bad_entry_point_leaves_the_built_in_back_ends(register, caplog):
    register("NOT_A_CANDIDATE")
    assert registry.candidates() == list(registry.BUILT_IN)
    assert "not_a_candidate" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention_backend": "flashinfr"}, "Did you mean 'flashinfer'"),
        ({"attention_backend": "triton", "device": "cpu"}, "'triton' can't run on device 'cpu'"),
        ({"attention_backend": "FLASH_ATTN", "device": "cpu"}, "'flash-attn' can't run on device 'cpu'"),
    ],
)
def test_a_back_end_that_makes_no_sense_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny("llama"), **settings, **SETTINGS)


class TestVerdicts:
    TEST = SelfTest(plugins.WRONG, Needs(), ("write",), Gpu("Tesla T4", (7, 5), 16 << 30, "550"))

    @pytest.fixture(autouse=True)
    def count_children(self, tmp_path, monkeypatch):
        monkeypatch.setenv("KVFERRY_CACHE_DIR", str(tmp_path))
        self.runs, self.failure = [], None
        monkeypatch.setattr(verdicts, "first_failure", lambda test: self.runs.append(test) or self.failure)

    def test_a_pass_is_remembered_for_its_device_and_shape_alone(self):
        test, gpu = self.TEST, self.TEST.gpu
        exams = [
            test,
            test._replace(needs=Needs(head_dim=128)),
            test._replace(needs=Needs(dtype="float16")),
            test._replace(needs=Needs(block_size=32)),
            test._replace(gpu=gpu._replace(name="Tesla V100")),
            test._replace(gpu=gpu._replace(driver="560")),
            test._replace(gpu=None),
            test._replace(options=("fused",)),
        ]
        assert [verdicts.failure_of(each) for each in exams * 2] == [None] * 16
        assert self.runs == exams

    def test_another_version_of_a_library_is_tested_again(self, tmp_path, monkeypatch):
        test = self.TEST._replace(candidate=replace(plugins.WRONG, packages=("some-ops",)))
        for version in ("1.0", "1.1"):
            info = tmp_path / version / f"some_ops-{version}.dist-info"
            info.mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: some-ops\nVersion: {version}\n")
            monkeypatch.syspath_prepend(info.parent)
            verdicts.failure_of(test)
            verdicts.failure_of(test)
        assert len(self.runs) == 2

    def test_a_failure_is_remembered_until_it_is_old_or_the_kernel_is_named(self, tmp_path):
        self.failure = Failure("write", "hung for 3 s")
        assert verdicts.failure_of(self.TEST) == "write hung for 3 s"
        assert "write hung for 3 s (on an earlier start" in verdicts.failure_of(self.TEST)
        assert len(self.runs) == 1
        verdicts.failure_of(self.TEST, retry=True)
        assert len(self.runs) == 2
        (path,) = (tmp_path / "verdicts").iterdir()
        os.utime(path, (0, time.time() - verdicts.FAILURE_SECONDS - 1))
        self.failure = None
        assert verdicts.failure_of(self.TEST) is None

    @pytest.mark.parametrize("contents", ["", "[]", '{"backend": "wrong"}'])
    def test_a_damaged_verdict_is_no_pass(self, tmp_path, contents):
        verdicts.failure_of(self.TEST)
        next((tmp_path / "verdicts").iterdir()).write_text(contents)
        self.failure = Failure("write", "hung for 3 s")
        assert verdicts.failure_of(self.TEST) == "write hung for 3 s"

    def test_it_works_where_nothing_can_be_written(self, tmp_path):
        (tmp_path / "verdicts").write_text("a file in the folder's way")
        assert [verdicts.failure_of(self.TEST), verdicts.failure_of(self.TEST), len(self.runs)] == [None, None, 2]
