defaults:
  seed: 5
  tolerance: {rtol: 1e-4, atol: 1e-5}
models:
  - name: all/{size}
    model: graph.pbtxt
    matrix: {size: [2]}
    inputs:
      graph/picture:0: {image: picture.png, preprocess: hub, size: "{size}"}
      numbers: {random: normal, shape: [3]}
      wave: {file: wave.npy}
      words: {value: [one, "two\nlines"]}
    outputs:
      head/negated: {atol: 1e-6}
      picture:
      wave:
      words:
    intermediates: [copies*]
