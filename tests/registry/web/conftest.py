import pytest

from tests import sharing, website


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A client of an empty registry, which the test may publish to."""
    monkeypatch.setenv("ASYNCRL_TOKEN", sharing.TOKEN)
    with website.serving(tmp_path / "registry") as client:
        yield client


@pytest.fixture
def url(site):
    return str(site.base_url)
