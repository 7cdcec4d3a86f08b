import pytest

from kvferry.engine import ConfigError, EngineSettings
from kvferry.engine.environment import warn_of_mistyped_variables


@pytest.mark.parametrize(
    ("given", "size"), [(4, 4 << 30), ("0.5", 1 << 29), ("512MiB", 512 << 20), ("1.5 GB", 1_500_000_000), (0, 0)]
)
def test_sizes_survive_being_saved(given, size):
    settings = EngineSettings.parse({"swap_space": given})
    assert settings.swap_space == EngineSettings.parse(settings.model_dump()).swap_space == size


def test_dtype_aliases():
    assert [EngineSettings.parse({"dtype": name}).dtype for name in ("half", "float")] == ["float16", "float32"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_model_length": 5}, "no setting 'max_model_length'. Did you mean 'max_model_len'"),
        ({"block_size": 24}, "block_size: .* multiple of 16"),
        ({"swap_space": "lots"}, "swap_space: 'lots' is not a size"),
        ({"swap_space": -1}, "is not a size"),
        ({"device": "tpu"}, "device: .*'cpu'"),
        ({"kv_cache_size": 1, "num_kv_blocks": 9}, "Set only one"),
    ],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(ConfigError, match=message):
        EngineSettings.parse(given)


@pytest.mark.parametrize(
    ("name", "warned"),
    [("KVFERRY_CACHE", True), ("KVFERY_CACHE_DR", True), ("KVFERRY_CACHE_DIR", False), ("HF_CACHE_DIR", False)],
)
def test_a_mistyped_variable_gets_a_warning(monkeypatch, caplog, name, warned):
    monkeypatch.setenv(name, "x")
    warn_of_mistyped_variables()
    assert (f"{name} is ignored. Did you mean 'KVFERRY_CACHE_DIR'?" in caplog.text) == warned
