import shutil

import pytest
import yaml

from support.leftovers import Leftovers
from support.models import random_prompt, tiny_chat_model
from support.servers import config_file, launched
from trials.client import wait_for

PROMPTS = [random_prompt(161, seed)["prompt_token_ids"] for seed in range(4)]


def ask(server, prompt):
    """The reply, and how many tokens were cached."""
    stream = server.stream(prompt=prompt, seed=0, max_tokens=8, ignore_eos=True, logprobs=0)
    return stream.result(), stream.usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.slow
def test_evicted_blocks_come_back_from_the_tiers_and_from_the_disk_after_a_restart(tmp_path):
    config, path = config_file("smollm2.yaml"), tmp_path / "config.yaml"
    cache = {"host_size": "1MiB", "disk_dir": str(tmp_path / "kv"), "disk_size": "8MiB", "transfers": "always"}
    args = {
        "model": str(tiny_chat_model("llama")),
        "engine": {"num_kv_blocks": 12, "max_model_len": 192},
        "cache": cache,
    }
    config["applications"][0]["args"] = args
    path.write_text(yaml.safe_dump(config))

    with launched(path) as server:
        replies = [ask(server, prompt)[0] for prompt in PROMPTS[:3]]
        wait_for(lambda: server.cluster()["tiers"][0]["units"] >= 19, "the evicted blocks to reach the tiers")
        assert ask(server, PROMPTS[0]) == (replies[0], 160)
        assert server.counters()["prefill_tokens"] == 3 * 161 + 1
        replies.append(ask(server, PROMPTS[3])[0])  # still on the device when the server stops
        assert server.process.interrupt() == 0

    files = sorted((tmp_path / "kv").rglob("*.kvu"), key=lambda file: file.stat().st_mtime_ns)
    assert len(files) == 40
    with launched(path, "--block-size", "32") as server:
        assert [ask(server, PROMPTS[number]) for number in (0, 3)] == [(replies[0], 160), (replies[3], 160)]
        for file in files:
            file.write_bytes(file.read_bytes()[:-9])
        assert ask(server, PROMPTS[1]) == (replies[1], 0)
        wait_for(lambda: "fails its checksum" in server.process.log(), "the miss to be logged")
        assert sum(file.exists() for file in files) == 30
        server.wait_until_idle()
        shutil.rmtree(tmp_path / "kv")
        wait_for(lambda: server.cluster()["tiers"][0]["disk_bytes"] == 0, "the tier to notice that its files are gone")
        leftovers = Leftovers(server.process)
        server.process.popen.kill()
        leftovers.wait_until_gone()
