"""Steps that the Keras tests share."""

import numpy as np

from persistor.execution.session import GraphRunner
from persistor.models.keras import open_keras_file, open_keras_model
from persistor.models.protocol import OpenOptions


def sample(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def seeded(model):
    """The model with seeded weights, all positive where they are variances."""
    arrays = [sample(*w.shape, seed=i) / 2 for i, w in enumerate(model.weights)]
    for weight, values in zip(model.weights, arrays, strict=True):
        weight.assign(np.abs(values) if "variance" in weight.name else values)
    return model


def opened(source, **options):
    is_path = hasattr(source, "suffix")
    return (open_keras_file if is_path else open_keras_model)(source, OpenOptions(**options))


def assert_close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def run_and_replay(model, inputs, outputs=None, intermediates=()):
    """What Keras computes, once the frozen graph has been found to give the same."""
    model.reset()
    run = model.run(inputs, outputs or model.own_outputs(), intermediates)
    values = {**run.predictions, **run.intermediates}
    frozen = model.freeze(inputs, [*run.predictions, *run.intermediates])
    with GraphRunner(frozen.graph, [*inputs, *values]) as runner:
        for name, replayed in runner.run(inputs, list(values)).items():
            assert_close(replayed, values[name])
    return run


def predict(model, *arrays):
    """The only output, for arrays in the order of the inputs."""
    specs = model.open_inputs(model.own_outputs())
    inputs = {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
    (prediction,) = run_and_replay(model, inputs).predictions.values()
    return prediction
