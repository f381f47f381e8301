models:
  - name: binary
    model: graph.pbtxt
    storage: binary
    inputs:
      scores: {each: scores/*.npy}
      words: {value: [one, "two\nlines"]}
    outputs:
      negated: {compare: top_k, k: 1}
      short:
      words:
  - name: text
    model: graph.pbtxt
    inputs:
      words: {file: note.txt}
    cases:
      clip: {scores: {audio: clip.wav, samples: 4}}
      drawn: {scores: {random: normal, shape: [2, 3]}}
    outputs: [negated, words]
