"""A narrow MobileNetV2 with seeded weights, as a classifier and under a DeepLabV3 head.

Neither is trained: their classes mean nothing. They have the real networks' ops and interfaces.
"""

import math

import numpy as np
import tensorflow as tf
from seeded import Weights

CROP = 513
# Expansion, channels, repeats and stride of each stage: MobileNetV2's, narrower and shallower.
STAGES = ((1, 8, 1, 1), (4, 8, 2, 2), (4, 16, 2, 2), (4, 16, 2, 2), (4, 24, 1, 1), (4, 32, 2, 2))
# Untrained ReLU networks drift to one output for every input. Here each ReLU6 is centred on 3, and
# the next batch norm takes that mean out again, which needs no statistics from a particular CPU.
RELU_MEAN = 3.0


class Network:
    def __init__(self, seed: int, epsilon: float) -> None:
        self.weights = Weights(seed)
        self.epsilon = epsilon

    def conv(
        self,
        x: tf.Tensor,
        channels: int,
        mean: float,
        size: int = 1,
        stride: int = 1,
        rate: int = 1,
    ) -> tf.Tensor:
        """A convolution and its batch norm, for an input whose values centre on `mean`."""
        shape = (size, size, x.shape[-1], channels)
        kernel = self.weights.kernel(shape, math.prod(shape[:3]))
        y = tf.nn.conv2d(x, kernel, stride, "SAME", dilations=rate)
        return self.norm(y, mean, kernel.reshape(-1, channels))

    def depthwise(self, x: tf.Tensor, stride: int, rate: int) -> tf.Tensor:
        kernel = self.weights.kernel((3, 3, x.shape[-1], 1), 9)
        y = tf.nn.depthwise_conv2d(
            x, kernel, [1, stride, stride, 1], "SAME", dilations=[rate, rate]
        )
        return self.norm(y, RELU_MEAN, kernel.reshape(9, -1))

    def norm(self, x: tf.Tensor, input_mean: float, kernel: np.ndarray) -> tf.Tensor:
        channels = [kernel.shape[1]]
        mean = np.array([input_mean * math.fsum(column) for column in kernel.T], np.float32)
        return tf.compat.v1.nn.fused_batch_norm(
            x,
            scale=self.weights.uniform(channels, 0.8, 1.2),
            offset=self.weights.uniform(channels, -0.05, 0.05),
            mean=mean,
            variance=self.weights.uniform(channels, 0.8, 1.2),
            epsilon=self.epsilon,
            is_training=False,
        )[0]

    def backbone(self, image: tf.Tensor, output_stride: int) -> tf.Tensor:
        with tf.name_scope("MobilenetV2/Conv"):
            x = self.conv(relu6(self.conv(image * 3, 8, 0, size=3, stride=2)), 8, RELU_MEAN)
        reached, rate = 2, 1
        for stage, (expansion, channels, repeats, stride) in enumerate(STAGES):
            for repeat in range(repeats):
                step = stride if repeat == 0 else 1
                is_atrous = reached * step > output_stride
                with tf.name_scope(f"MobilenetV2/block_{stage}_{repeat}"):
                    y = relu6(self.conv(x, x.shape[-1] * expansion, 0))
                    y = relu6(self.depthwise(y, 1 if is_atrous else step, rate))
                    y = self.conv(y, channels, RELU_MEAN)
                    x = x + y if y.shape[1:] == x.shape[1:] else y
                reached, rate = (reached, rate * step) if is_atrous else (reached * step, rate)
        return x


def relu6(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu6(x + RELU_MEAN)


def classifier(classes: int = 10, epsilon: float = 1e-3) -> tf.compat.v1.GraphDef:
    network = Network(seed=1, epsilon=epsilon)
    with tf.Graph().as_default() as graph:
        image = tf.compat.v1.placeholder(tf.float32, [None, 96, 96, 3], "input")
        features = relu6(network.conv(network.backbone(image, output_stride=32), 64, 0))
        pooled = tf.reduce_mean(features, [1, 2]) - RELU_MEAN
        logits = tf.matmul(pooled, network.weights.kernel((64, classes), 64), name="logits")
        tf.nn.softmax(logits, name="probabilities")
    return graph.as_graph_def()


def deeplab(classes: int = 21, epsilon: float = 1e-3) -> tf.compat.v1.GraphDef:
    network = Network(seed=2, epsilon=epsilon)
    with tf.Graph().as_default() as graph:
        image = tf.compat.v1.placeholder(tf.uint8, [1, None, None, 3], "ImageTensor")
        height, width = tf.shape(image)[1], tf.shape(image)[2]
        scaled = tf.cast(image, tf.float32) / 127.5 - 1
        fits = tf.Assert(
            tf.maximum(height, width) <= CROP,
            [f"the image is over {CROP} pixels a side; use `preprocess: deeplab`"],
        )
        with tf.control_dependencies([fits]):
            padded = tf.pad(scaled, [[0, 0], [0, CROP - height], [0, CROP - width], [0, 0]])
        features = network.backbone(tf.reshape(padded, [1, CROP, CROP, 3]), output_stride=16)
        with tf.name_scope("aspp"):
            pooled = network.conv(tf.reduce_mean(features, [1, 2], keepdims=True), 16, 0)
            branches = [
                resize(pooled, features.shape[1]),
                network.conv(features, 16, 0),
                *(network.conv(features, 16, 0, size=3, rate=rate) for rate in (6, 12, 18)),
            ]
            joined = relu6(network.conv(relu6(tf.concat(branches, -1)), 32, RELU_MEAN))
        kernel = network.weights.kernel((1, 1, 32, classes), 32)
        logits = tf.nn.conv2d(joined - RELU_MEAN, kernel, 1, "SAME", name="logits")
        labels = tf.argmax(resize(logits, CROP), axis=3)
        tf.identity(labels[:, :height, :width], "SemanticPredictions")
    return graph.as_graph_def()


def resize(x: tf.Tensor, side: int) -> tf.Tensor:
    return tf.compat.v1.image.resize_bilinear(x, [side, side], align_corners=True)
