"""Run as a program: Ray's command line, for nodes that all live on this machine's loopback.

The switch that keeps Ray on loopback also makes `ray start` refuse to be a worker. Only that check is told otherwise.
"""

from types import SimpleNamespace

from ray.scripts import scripts

if __name__ == "__main__":
    scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    scripts.main()
