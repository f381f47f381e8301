# The tolerances under `outputs` come from `persistor calibrate --write`.
defaults:
  seed: 0

models:
  # Seeded weights: the real networks' ops and interfaces, but classes that mean nothing.
  - name: deeplabv3_seeded
    builder: scripts/builders/mobilenet.py:deeplab
    depends: [scripts/builders/seeded.py]
    inputs:
      graph/ImageTensor:0: {image: scripts/photos/chelsea.png, preprocess: deeplab}
    outputs:
      graph/SemanticPredictions:0: {mismatch: 5.8e-5}
      logits: {rtol: 0.0, atol: 0.0002}

  - name: mobilenetv2_seeded
    builder: scripts/builders/mobilenet.py:classifier
    depends: [scripts/builders/seeded.py]
    inputs:
      input: {image: [scripts/photos/chelsea.png, scripts/photos/coffee.png], preprocess: inception}
    outputs:
      logits: {rtol: 0.0, atol: 2.7e-5}
      probabilities: {rtol: 0.0, atol: 3.6e-6}

  - name: lstm_gru_seeded
    builder: scripts/builders/recurrent.py:lstm_gru
    depends: [scripts/builders/seeded.py]
    inputs:
      sequence: {random: normal, shape: [2, 12, 5]}
    outputs:
      lstm: {rtol: 0.0, atol: 1.5e-6}
      scores: {rtol: 0.0, atol: 2.2e-6}

  # Trained by scripts/train_digits.py.
  - name: digits
    model: scripts/models/digits.keras
    inputs:
      pixels: {random: uniform, shape: [4, 8, 8, 1]}
    outputs:
      probabilities: {rtol: 2.3e-5, atol: 1.2e-38}
    intermediates: true

  - name: ops/conv2d/{padding}_stride{stride}
    builder: scripts/builders/ops.py:conv2d
    depends: [scripts/builders/seeded.py]
    matrix: {padding: [SAME, VALID], stride: [1, 2]}
    outputs: [output]

  - name: ops/{kind}_pool/{padding}
    builder: scripts/builders/ops.py:pool
    matrix: {kind: [max, average], padding: [SAME, VALID]}
    outputs: [output]

  - name: ops/resize/{method}
    builder: scripts/builders/ops.py:resize
    matrix: {method: [nearest, bilinear, bicubic]}
    outputs: [output]

  # It only moves values, so every dtype must come out exactly.
  - name: ops/reverse/{dtype}
    builder: scripts/builders/ops.py:reverse
    matrix: {dtype: [float16, bfloat16, float64, uint8, int64, bool]}
    tolerance: {rtol: 0, atol: 0}

  # A sample of the op suite. `persistor suite` writes all of it.
  - name: conformance
    suite:
      - Conv2D/float32_same_*stride_2
      - FloorDiv/int32_all_signs
      - Round/float32_halves
      - StridedSlice/float32_negative_stride
      - StridedSlice/float32_negative_stride_begin_mask
      - StridedSlice/float32_negative_stride_end_mask
      - StridedSlice/float32_negative_stride_to_minus_one
      - StridedSlice/float32_negative_stride_whole_axis
      - TopKV2/float32_unsorted

  # Published, trained models. They are skipped until `persistor generate --fetch` downloads them.
  - name: deeplab_mobilenetv2_coco_voc_trainval
    model:
      url: https://storage.googleapis.com/download.tensorflow.org/models/deeplabv3_mnv2_pascal_trainval_2018_01_29.tar.gz
      md5: 4020e71ab31636648101b000cca3b6b4
    inputs: &deeplab_inputs
      graph/ImageTensor:0: {image: scripts/photos/chelsea.png, preprocess: deeplab}
    outputs:
      graph/SemanticPredictions:0: {mismatch: 0.001}

  - name: deeplabv3_xception_voc_trainaug
    model:
      url: https://storage.googleapis.com/download.tensorflow.org/models/deeplabv3_pascal_train_aug_2018_01_04.tar.gz
      md5: a9b468a2928a5006a216ab84a3031e4d
    inputs: *deeplab_inputs
    outputs:
      graph/SemanticPredictions:0: {mismatch: 0.001}

  # No checksum is known for this one. Fetching it prints the SHA-256 to pin here.
  - name: deeplab_mobilenetv2_dm05_coco_voc_trainaug
    model:
      url: https://storage.googleapis.com/download.tensorflow.org/models/deeplabv3_mnv2_dm05_pascal_trainaug_2018_10_01.tar.gz
    inputs: *deeplab_inputs
    outputs:
      graph/SemanticPredictions:0: {mismatch: 0.001}

  - name: mobilenet_v1_0.5_128
    model:
      url: https://storage.googleapis.com/download.tensorflow.org/models/mobilenet_v1_2018_02_22/mobilenet_v1_0.5_128.tgz
      md5: 1950d02e12e2c85613c6f973b1213d1b
    inputs:
      input: {image: scripts/photos/chelsea.png, preprocess: inception, size: 128}
    outputs:
      - MobilenetV1/Predictions/Reshape_1

  - name: ssd_mobilenet_v1_coco_2018_01_28
    model:
      url: https://storage.googleapis.com/download.tensorflow.org/models/object_detection/ssd_mobilenet_v1_coco_2018_01_28.tar.gz
      md5: 7612ea0c6f01400500442dd66006f955
      member: ssd_mobilenet_v1_coco_2018_01_28/frozen_inference_graph.pb
    inputs:
      image_tensor: {image: scripts/photos/coffee.png, preprocess: resize_only, size: 300}
    outputs:
      detection_boxes:
      detection_scores:
      # Class ids and a count, although their dtype is float32.
      detection_classes: {rtol: 0, atol: 0}
      num_detections: {rtol: 0, atol: 0}
