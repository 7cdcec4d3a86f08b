"""Applications of other shapes, one after the other on one cluster of two nodes."""

import itertools
import os
import signal
import threading

import psutil
import pytest

from kvferry.engine import LLM, SamplingParams
from support.models import random_prompt, tiny_chat_model
from support.servers import config_file, faulty_config
from trials.client import wait_for

pytestmark = pytest.mark.slow
ENGINE = {"num_kv_blocks": 200, "max_model_len": 512, "threads": 1}


def test_a_prompt_prefilled_in_one_pool_is_decoded_in_an_unlike_one_and_not_computed_again(ray):
    model, prompts = str(tiny_chat_model("gemma2")), [random_prompt(length, length) for length in (5, 64, 203)]
    pools = {
        "prefill": {"role": "prefill", "attention_backend": "reference", "block_size": 32, "resources": {"first": 1}},
        # Each node has room for one of its ranks, so they sum over gloo.
        "decode": {"role": "decode", "tensor_parallel_size": 2, "resources": {"rank": 1}, "num_kv_blocks": 100},
    }
    params = {"temperature": 0, "max_tokens": 40, "ignore_eos": True, "n": 2, "logprobs": 0}
    with LLM(model, **ENGINE) as llm:
        expected = llm.generate(prompts, SamplingParams(**params))
    with ray.serve(faulty_config(model=model, engine=ENGINE, pools=pools, cache={"host_size": "64MiB"})) as server:
        streams = [server.stream(prompt=prompt["prompt_token_ids"], **params) for prompt in prompts]
        for stream, output in zip(streams, expected, strict=True):
            for reply in output.outputs:
                choice = stream.result()[reply.index]
                assert choice["text"] == reply.text
                logprobs = [entry.logprob for each in reply.logprobs for entry in each.values()]
                assert choice["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)
        server.wait_until_idle()
        counters = server.counters()
        assert (counters["prefill_tokens"], counters["generated_tokens"]) == (5 + 64 + 203, 3 * 2 * 40)
        assert counters["transferred_blocks"] > 0 == counters["recomputed_tokens"]
        (ranks,) = [replica["rank_pids"] for replica in server.serving() if replica["pool"] == "decode"]
        assert len({psutil.Process(pid).ppid() for pid in ranks}) == 2
        for seed in range(4):  # too much for the decode pool's cache, so its ranks export blocks to a tier
            server.stream(prompt=random_prompt(450, seed)["prompt_token_ids"], max_tokens=3, ignore_eos=True).result()
        wait_for(lambda: any(tier["units"] for tier in server.cluster()["tiers"]), "a spill", 30)


def test_the_gemma27b_config_serves_on_two_ranks_and_a_dead_or_hung_one_brings_a_new_group(ray):
    config = config_file("gemma27b.yaml")
    args = config["applications"][0]["args"]
    args["model"], args["pools"]["gpu"]["device"] = str(tiny_chat_model("gemma2")), "cpu"
    args["pools"]["gpu"]["tensor_parallel_size"] = 2  # as on 40 GB cards
    body = {"model": "gemma27b", "prompt": "Hello", "seed": 1, "max_tokens": 600, "ignore_eos": True, "logprobs": 0}
    with ray.serve(config) as server:
        expected = server.stream(**body).result()
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            (old,) = server.serving()
            ranks, stream = [psutil.Process(pid) for pid in old["rank_pids"]], server.stream(**body)
            wait_for(lambda: stream.pieces, "the first token")  # noqa: B023
            os.kill(ranks[1].pid, fault)
            assert len(ranks) == 2 and stream.is_open
            assert stream.result() == expected
            (new,) = server.serving()
            assert len({*new["rank_pids"], *old["rank_pids"]}) == 4
            assert psutil.wait_procs(ranks, timeout=60)[1] == []
        server.wait_until_idle()
        assert server.counters()["resumes"] >= 1


@pytest.mark.extended
def test_a_pool_goes_from_zero_to_two_and_back_with_no_failed_request(ray):
    pool = {"min_replicas": 0, "max_replicas": 2, "max_num_seqs": 4, "target_queue_depth": 2}
    pool |= {"upscale_delay_s": 1, "downscale_delay_s": 5}
    body = {"prompt": "Hello", "seed": 1, "max_tokens": 150, "ignore_eos": True, "logprobs": 0}
    with ray.serve(faulty_config(model=str(tiny_chat_model("gemma2")), engine=ENGINE, pools={"main": pool})) as server:
        users, streams, sizes = 0, [], []

        def user(number):
            while number < users:
                streams.append(server.stream(**body).wait())

        def reach(size):
            wait_for(lambda: sizes.append(len(server.serving())) or sizes[-1] == size, f"{size} replicas")

        reach(0)
        assert server.is_healthy()
        expected = server.stream(**body).result()
        reach(1)
        users, threads = 12, [threading.Thread(target=user, args=[number], daemon=True) for number in range(12)]
        try:
            for thread in threads:
                thread.start()
            reach(2)
            wait_for(lambda: all(each["running"] for each in server.serving()), "both replicas to work")
            users = 2
            reach(1)
            wait_for(lambda: len(server.cluster()["replicas"]) == 1, "the other to go")
        finally:
            users = 0
        for thread in threads:
            thread.join()
        reach(0)
        wait_for(lambda: not ray.pids("Engine-main"), "no replica to linger")
    assert [size for size, _ in itertools.groupby(sizes[sizes.index(0) :])] == [0, 1, 2, 1, 0]
    assert len(streams) >= 12 and all(stream.result() == expected for stream in streams)
