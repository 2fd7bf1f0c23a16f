import jax
import pytest


@pytest.fixture(autouse=True)
def on_the_cpu_unless_marked_gpu(request):
    """The tolerances assume a CPU, where Newton-Schulz runs in float32."""
    with jax.default_device(None if request.node.get_closest_marker("gpu") else "cpu"):
        yield
