import json
import re
import socket

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from kvferry.cluster.config import AppSettings
from kvferry.deployments.cli import main
from kvferry.deployments.local_ray import FAST_SERVE
from kvferry.deployments.serve_file import ServeFile
from support.models import tiny_chat_model
from support.servers import BIN, ROOT, Process

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
GEMMA_27B = {
    "model_type": "gemma2",
    "dtype": "bfloat16",
    "num_hidden_layers": 46,
    "hidden_size": 4608,
    "intermediate_size": 36864,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "vocab_size": 256000,
    "sliding_window": 4096,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def gemma(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_27B))
    return str(tmp_path)


def test_plan_works_from_the_config_alone(gemma, capsys):
    assert main(["plan", gemma, "--gpu-memory", "80GiB", "-tp", "2"]) == 0
    printed = capsys.readouterr().out
    assert "27.2 billion parameters" in printed and "368KiB inside the window of 4,096, 184KiB beyond" in printed
    assert "at most 25.4GiB a rank" in printed and "sequences of 8,192 tokens" in printed


@pytest.mark.parametrize(("memory", "ranks"), [("141GiB", 1), ("79GiB", 1), ("45GiB", 2), ("22GiB", 4)])
def test_auto_takes_the_fewest_gpus_with_a_useful_cache(gemma, capsys, memory, ranks):
    assert main(["plan", gemma, "--gpu-memory", memory, "-tp", "auto"]) == 0
    printed = capsys.readouterr().out
    assert f"{ranks} rank(s)" in printed
    assert int(re.search(r"([\d,]+) tokens a replica", printed)[1].replace(",", "")) >= 32_768


def test_auto_says_when_no_number_of_gpus_would_do(gemma, capsys):
    assert main(["plan", gemma, "--gpu-memory", "2GiB", "-tp", "auto"]) == 1
    assert "No tensor_parallel_size fits" in capsys.readouterr().err


def test_plan_says_when_a_model_does_not_fit(gemma, capsys):
    assert main(["plan", gemma, "--gpu-memory", "40GiB"]) == 1
    assert "Raise tensor_parallel_size" in capsys.readouterr().out


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_each_config_passes_our_schema_and_rays_however_it_was_saved(path, tmp_path):
    assert ServeDeploySchema.model_validate(yaml.safe_load(path.read_text())).grpc_options.grpc_servicer_functions
    windows = tmp_path / "saved.yaml"
    windows.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert ServeFile.of(str(windows)) == ServeFile.of(str(path))
    assert AppSettings.parse(ServeFile.of(str(path)).args).pools
    assert ServeFile.of(str(path)).env.items() >= FAST_SERVE.items()


def test_flags_win_over_the_file_in_every_pool():
    file = ServeFile.of(str(ROOT / "configs" / "two-pools.yaml"))
    file.override({"block_size": "48", "num_kv_blocks": "9"}, {"max_replicas": 5})
    pools = AppSettings.parse(file.args).pools.values()
    assert {(pool.engine.block_size, pool.engine.num_kv_blocks, pool.max_replicas) for pool in pools} == {(48, 9, 5)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Can't read the config"),
        ("a: [", "not valid YAML"),
        ("", "needs `applications`"),
        ("model: x", "needs `applications`"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, capsys, text, message):
    if text is not None:
        (tmp_path / "bad.yaml").write_text(text)
    assert main(["plan", str(tmp_path / "bad.yaml")]) == 1
    assert message in capsys.readouterr().err


def test_a_mistyped_flag_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "model", "--max-model-length", "5"])
    assert "Did you mean '--max-model-len'?" in capsys.readouterr().err


def test_a_busy_port_is_refused_before_ray_starts(capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert main(["serve", "model", "--port", str(busy.getsockname()[1])]) == 1
    assert "Choose another --port" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "cuda", "-tp", "6"], "needs 6 GPU, but the Ray cluster has"),
        (["--kv-cache-size", "900GiB"], "Lower kv_cache_size"),  # only the replica can tell
    ],
)
def test_a_failed_start_gives_its_reason_and_a_non_zero_status(flags, message):
    with Process(
        [BIN / "kvferry", "serve", tiny_chat_model("llama"), "--port", "0", "--grpc-port", "0", *flags]
    ) as process:
        assert process.popen.wait(200) == 1
        assert any(line.startswith("kvferry: ") and message in line for line in process.log().splitlines())
