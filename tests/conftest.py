import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache, and never reach a hub or a tracking server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FNLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # mlflow-skinny has no database.
        patch.setenv(
            "MLFLOW_TRACKING_URI", tmp_path_factory.mktemp("mlflow").joinpath("runs").as_uri()
        )
        patch.setenv("FNLAB_JIT", "trace")
        yield


@pytest.fixture(autouse=True)
def seeded_and_traced(request, monkeypatch):
    """`jit` traces but skips the slow compiler, except in tests marked `compiled`."""
    torch.manual_seed(0)
    if request.node.get_closest_marker("compiled"):
        monkeypatch.setenv("FNLAB_JIT", "on")
