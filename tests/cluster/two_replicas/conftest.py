import pytest

from support.adapters import adapted
from support.models import tiny_chat_model
from support.servers import faulty_config, ray_cluster
from trials.client import wait_for

TEMPLATE = "{{ tools }}<tool_call><function=<parameter={{ messages[0].content }}<think>\n"


@pytest.fixture(scope="package")
def ray():
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="package")
def server(ray):
    config = faulty_config(
        model=str(tiny_chat_model("gemma2")),
        chat_template=TEMPLATE,
        engine={"num_kv_blocks": 2400, "max_model_len": 2048, "threads": 1},
        pools={"main": {"min_replicas": 2, "step_timeout_s": 8}},
        cache={"transfers": "always", "host_size": "16MiB"},
        lora_modules={"fixed": adapted("plain", "gemma2", 0)[0].lora_path},
        allow_runtime_lora_updating=True,
    )
    with ray.serve(config) as server:
        yield server


@pytest.fixture(autouse=True)
def two_replicas(server):
    wait_for(server.is_healthy, "the whole graph")
    wait_for(lambda: len(server.serving()) == len(server.cluster()["replicas"]) == 2, "two replicas")
