import pytest

from kvferry.cluster.autoscaling import desired_replicas

MAX_NUM_SEQS = 16


def settle(replicas, requests):
    """The sizes that a pool goes through under a steady number of requests."""
    sizes = [replicas]
    for _ in range(20):
        running = min(requests, MAX_NUM_SEQS * sizes[-1])
        sizes.append(desired_replicas(sizes[-1], requests - running, running / MAX_NUM_SEQS, target_queue_depth=4))
    return sizes


@pytest.mark.parametrize("start", [0, 1, 3, 12])
def test_a_steady_load_settles_without_flapping(start):
    for requests in range(150):
        sizes = settle(start, requests)
        assert len(set(sizes[-12:])) == 1
        peak = sizes.index(max(sizes))
        assert sizes[:peak] == sorted(sizes[:peak]) and sizes[peak:] == sorted(sizes[peak:], reverse=True)
        assert requests - MAX_NUM_SEQS * sizes[-1] < max(1, 4 * sizes[-1])


def test_from_zero_and_back():
    assert settle(0, requests=1)[-1] == 1
    assert settle(5, requests=0)[-1] == 0


def test_a_burst_at_most_doubles_the_pool_at_a_time():
    assert settle(2, requests=1000)[:4] == [2, 4, 8, 16]
