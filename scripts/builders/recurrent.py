"""A Keras model of recurrent layers, with seeded weights."""

import keras
from seeded import Weights


def lstm_gru() -> keras.Model:
    sequence = keras.Input((12, 5), name="sequence")
    states = keras.layers.LSTM(8, return_sequences=True, name="lstm")(sequence)
    summary = keras.layers.GRU(6, name="gru")(states)
    model = keras.Model(sequence, keras.layers.Dense(3, name="scores")(summary), name="lstm_gru")
    weights = Weights(seed=3)
    model.set_weights([weights.kernel(w.shape, w.shape[0], gain=1.5) for w in model.weights])
    return model
