"""Reads a Serve config file, for the commands that take one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kvferry.cluster.config import CACHE_SIZES
from kvferry.engine.errors import ConfigError

IMPORT_PATH = "kvferry.deployments.app:build"
GRPC_SERVICER = "kvferry.deployments.grpc.service.add_to_server"
APPLICATION_KEYS = {"name", "import_path", "args", "route_prefix", "runtime_env", "logging_config"}
TOP_KEYS = {"applications", "http_options", "grpc_options", "controller_options", "logging_config", "proxy_location"}


@dataclass
class ServeFile:
    args: dict[str, Any]
    name: str = "llm"
    route_prefix: str = "/"
    http_options: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    grpc_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model_or_path: str) -> "ServeFile":
        path = Path(model_or_path)
        if path.suffix.lower() not in (".yaml", ".yml"):
            return cls({"model": model_or_path})
        try:
            config = yaml.safe_load(path.read_bytes())
        except OSError as error:
            raise ConfigError(f"Can't read the config {path}: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise ConfigError(f"{path} is not valid YAML: {error}") from None
        try:
            (app,) = config["applications"]
            if app["import_path"] != IMPORT_PATH:
                raise ValueError
            env = {
                str(key): str(value) for key, value in ((app.get("runtime_env") or {}).get("env_vars") or {}).items()
            }
            read = cls(
                dict(app["args"]),
                app.get("name", "llm"),
                app.get("route_prefix", "/"),
                dict(config.get("http_options") or {}),
                env,
                dict(config.get("grpc_options") or {}),
            )
        except (KeyError, TypeError, ValueError, AttributeError):
            raise ConfigError(
                f"{path} needs `applications` with one entry, which has `import_path: {IMPORT_PATH}` and `args`."
            ) from None
        others = (
            (config.keys() - TOP_KEYS)
            | (app.keys() - APPLICATION_KEYS)
            | ((app.get("runtime_env") or {}).keys() - {"env_vars"})
        )
        if others:
            raise ConfigError(
                f"kvferry can't apply `{min(map(str, others))}` in {path}. Remove it, or use Ray's `serve run`."
            )
        return read

    def override(self, engine: dict[str, Any], pool: dict[str, Any]) -> None:
        """Flags win over the file, in every pool."""
        shared, pools = self.args.get("engine") or {}, self.args.get("pools") or {"main": {}}
        if not all(isinstance(part, dict) for part in (shared, pools)) or not all(
            isinstance(p or {}, dict) for p in pools.values()
        ):
            return  # validation will say what is wrong
        replaced = engine.keys() | (CACHE_SIZES if engine.keys() & CACHE_SIZES else set())

        def without(given: dict[str, Any] | None) -> dict[str, Any]:
            return {key: value for key, value in (given or {}).items() if key not in replaced}

        self.args |= {
            "engine": without(shared) | engine,
            "pools": {name: without(own) | pool for name, own in pools.items()},
        }
