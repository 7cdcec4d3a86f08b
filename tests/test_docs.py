import re
from pathlib import Path

import pytest

from kvferry.cluster.config import AppSettings, CacheSettings, LimitSettings, PoolSettings
from kvferry.engine import EngineSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("settings", [AppSettings, CacheSettings, EngineSettings, LimitSettings, PoolSettings])
def test_every_setting_has_a_row(settings):
    text = (ROOT / "docs" / ("operations.md" if settings is LimitSettings else "configuration.md")).read_text()
    named = {name for cell in re.findall(r"^\| (.+?) \|", text, re.M) for name in re.findall(r"`(\w+)`", cell)}
    assert settings.model_fields.keys() <= named


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
