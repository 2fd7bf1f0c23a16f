"""Settings for every test: four simulated CPU devices, no implicit rank promotion, and the `gpu` marker."""

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _true_float32_products(request):
    """A GPU rounds the factors of float32 products to ten bits, which the models' tolerances do not allow for."""
    exact = request.path.parent.name in ("layers", "models", "training")
    with jax.default_matmul_precision("highest" if exact else None):
        yield


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", "")  # A command would set it for every later test's processes.
        yield
