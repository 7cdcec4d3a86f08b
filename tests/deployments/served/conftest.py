import openai
import pytest

from support.models import SMOLLM, downloaded
from support.servers import ROOT, launched


@pytest.fixture(scope="package")
def server():
    """Started with the README's command."""
    downloaded(SMOLLM)
    env = {"KVFERRY_HANG_TIMEOUT_S": "60"}  # a test pauses the cache manager for as long as a lease lasts
    with launched("--max-model-len", "2048", command=[ROOT / "scripts" / "serve"], api_key="sesame", env=env) as server:
        yield server


@pytest.fixture(scope="package")
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0, http_client=direct)
