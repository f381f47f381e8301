import importlib

import pytest


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    """Keras 3, then tf-keras."""
    return importlib.import_module(request.param)
