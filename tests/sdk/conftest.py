import pytest

from rayflow.settings import settings
from tests.sdk.harness import Bundle


@pytest.fixture
def bundle(tmp_path):
    return Bundle(tmp_path)


@pytest.fixture(autouse=True)
def configure(tmp_path, monkeypatch):
    """Call it with SECTION__KEY=value to change a setting."""

    def change(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"RAYFLOW__{name}", str(value))
        settings.cache_clear()

    monkeypatch.setenv("RAYFLOW_HOME", str(tmp_path / "home"))
    change()
    yield change
    settings.cache_clear()
