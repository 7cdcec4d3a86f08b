import pytest

from chart_schema import TARGET, values_schema
from kvferry.cluster.config import AppSettings
from support.chart import CHART, helm, needs, render

pytestmark = needs("helm")

AWKWARD = " {% if a == \"b\" %}\n---\nkey: 'it's' # {{ x }} \\n\r\n\t- [é, 🙂]: <&>  \n\n"


def gpu(**keys):
    return {"pools": {"gpu": keys}}


def refusal(values):
    done = helm("install", "llm", CHART, "--dry-run=client", example="gemma27b", values=values)
    assert done.returncode == 1
    return done.stderr


def test_the_schema_follows_the_settings():
    assert TARGET.read_text() == values_schema(), "Run .venv/bin/python scripts/chart_schema.py"


def test_the_schema_names_each_bad_key():
    message = refusal(
        {
            "pool": {},
            "engine": {"max_model_length": 1, "block_size": 24, "dtype": "fp7"},
            "pools": {
                "gpu": {"device": "tpu", "max_replica": 2, "pod": {"resources": {"limits": {"gpu": 1}}}},
                "other": {"max_model_len": 99, "resources": {"a'; b": 1}},
            },
            "cache": {"host_size": "32 gigs"},
            "secrets": {"apiKey": {"value": "in the open"}},
            "headRecovery": {"redisAddress": "redis://:password@redis:6379"},
        }
    )
    for part in (
        "additional properties 'pool' not allowed",
        "'/engine': additional properties 'max_model_length'",
        "'/engine/block_size'",
        "'/engine/dtype'",
        "'/pools/gpu/device': value must be one of",
        "'/pools/gpu': additional properties 'max_replica'",
        "invalid propertyName 'gpu'",
        "'/pools/other': additional properties 'max_model_len'",
        "invalid propertyName 'a\\'; b'",
        "'/cache/host_size'",
        "'/secrets/apiKey': additional properties 'value'",
        "'/headRecovery/redisAddress'",
    ):
        assert part in message


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": ""}, "model is not set"),
        (gpu(min_replicas=9), "pools.gpu.min_replicas (9) is above pools.gpu.max_replicas (8)"),
        ({"pools": {"more": {"device": "cpu"}}}, "pools.more.image is not set"),
        ({"pools": {"more": {"image": "a"}}}, "pools.more.device must name a device"),
        ({"pools": {"Big_GPU": {}}}, "pools.Big_GPU can't name a worker group"),
        ({"pools": {"frontend": {}}}, "pools.frontend can't name a worker group"),
        (gpu(pod={"ranks": 3}), "pools.gpu.pod.ranks (3) must divide tensor_parallel_size (2)"),
        (gpu(pod={"resources": {"limits": {"nvidia.com/gpu": 1}}}), "pools.gpu.pod.resources.limits asks for 1 of"),
        (gpu(role="prefill"), "pools: none does the decode"),
        (gpu(kv_cache_size=1, num_kv_blocks=9), "pools.gpu: kv_cache_size and num_kv_blocks"),
        ({"cache": {"disk_dir": "/kv"}}, "needs both cache.disk_dir and cache.disk_size"),
        ({"cache": {"disk_dir": "kv", "disk_size": 1}}, "cache.disk_dir is where"),
        ({"volumes": {"diskTier": {"emptyDir": {}}}}, "volumes.diskTier is set, but"),
        ({"headRecovery": {"redisPassword": {"name": "redis"}}}, "no redisAddress"),
    ],
)
def test_values_that_conflict_are_refused_by_name(values, message):
    assert message in refusal(values)


def test_a_release_name_that_kuberay_would_refuse_is_refused():
    assert "starts with a letter" in helm("template", "27b", CHART, example="gemma27b").stderr


def test_settings_are_written_as_in_a_serve_config():
    engine = {"dtype": "half", "swap_space": 1.5, "kv_cache_size": "512 mb", "seed": 20_000_000, "threads": None}
    args = {"model": "m", "engine": engine, "limits": {"max_body_size": "1MiB"}, "tool_call_format": "auto"}
    settings = AppSettings.parse(render(values=args).args)
    assert settings.pools["main"].engine == settings.engine.parse(engine | {"device": "cpu"})
    assert settings.limits.max_body_size == 1 << 20


@pytest.mark.parametrize("text", [AWKWARD, "a: 'b'\n\"c\"\n", "no", "1e3", "a\u2028b\nc"])
def test_a_value_stays_one_value(text):
    notes = {"annotations": {"note": text}}
    release = render(
        "gemma27b",
        {"model": text, "served_model_name": text, "chat_template": text, "engine": {"revision": text}}
        | gpu(pod=notes | {"tolerations": [{"value": text}]})
        | {"env": [{"name": "NOTE", "value": text}], "services": {"http": notes}}
        | {"ingress": {"http": notes | {"host": "example.com"}}},
    )
    args, pod = release.args, release.pod("gpu")
    annotated = [pod, *(each for each in release.objects if each["metadata"]["name"] == "llm-http")]
    found = [args["model"], args["served_model_name"], args["chat_template"], args["engine"]["revision"]]
    found += [release.env("head")["NOTE"], pod["spec"]["tolerations"][0]["value"]]
    assert found + [each["metadata"]["annotations"]["note"] for each in annotated] == [text] * 9
