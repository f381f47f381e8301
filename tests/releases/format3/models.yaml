models:
  - name: stream
    model: cell.pbtxt
    inputs:
      x: {value: [[[1, 2]], [[10, 20]], [[100, 300]]], per_run: true}
    state: {h: h_next}
    outputs:
      h_next: {snr: 40}
  - name: sizes
    model: cell.pbtxt
    inputs:
      x: {value: [[1, -2], [-3, 4, 5]], per_run: true}
    outputs: [sign]
