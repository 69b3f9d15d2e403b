"""These tests are for a real GPU. `scripts/gpu-check --simulated` rehearses those that it can."""

import pytest

import gpu


@pytest.fixture(autouse=True, scope="module")
def real_or_rehearsed():
    if not (gpu.real() or gpu.CHOSEN):
        pytest.skip("there is no real GPU")


@pytest.fixture
def card():
    """For a test that needs what the simulated GPU lacks."""
    if not gpu.real():
        pytest.skip("the simulated GPU cannot do this")
