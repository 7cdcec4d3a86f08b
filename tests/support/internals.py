"""The release tests' only way into the code's private parts. When those move, this file changes and the tests don't."""

from kvferry.cluster.config import AppSettings
from kvferry.deployments.serve_file import ServeFile
from kvferry.engine import EngineSettings
from kvferry.engine.loading.identity import model_identity
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.kernels.portable import Unit

__all__ = ["AppSettings", "Unit", "cache_naming", "read_config"]


def read_config(path):
    return AppSettings.parse(ServeFile.of(str(path)).args)


def cache_naming(model, **settings):
    """What names a stored unit and gives it its meaning: the identity, and each layer's group and place in it."""
    resolved = ResolvedConfig.of(str(model), EngineSettings(**{"device": "cpu"} | settings))
    return {
        "identity": model_identity(resolved).hex(),
        "layers": " ".join(f"{g}.{n}" for g, n in resolved.groups.places),
    }
