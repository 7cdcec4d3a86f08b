"""Makes the paths in an application's settings absolute. It imports little, since Ray's start waits for it."""

from pathlib import Path

from kvferry.cluster.config import AppSettings


def anchored(settings: AppSettings) -> AppSettings:
    """A replica has another working folder, and may have another home."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    def settled(name: str) -> str:
        return absolute(name) if Path(name).expanduser().is_dir() else name

    folder = settings.cache.disk_dir
    cache = settings.cache.model_copy(update={"disk_dir": folder and absolute(folder)})
    adapters = [each.model_copy(update={"path": settled(each.path)}) for each in settings.lora_modules]
    return settings.model_copy(update={"model": settled(settings.model), "cache": cache, "lora_modules": adapters})
