// The toy importer of docs/guides/test-an-importer.md. Its LeakyRelu is wrong on purpose.
function fields(bytes) { // A protobuf message: for each field's number, a list of its values.
  const found = [];
  let at = 0;
  const integer = () => (bytes[at] < 128 ? bytes[at++] : bytes[at++] - 128 + 128 * integer());
  const take = (count) => bytes.subarray(at, (at += count));
  while (at < bytes.length) {
    const tag = integer(), kind = tag & 7;
    (found[tag >> 3] ??= []).push(kind ? take(kind === 2 ? integer() : kind === 5 ? 4 : 8) : integer());
  }
  return found;
}

const each = ({ shape, data }, compute) => ({ shape, data: data.map(compute) });

const OPS = {
  Identity: (attrs, x) => x,
  Const(attrs) {
    const { 2: [shape], 4: [content] } = fields(attrs.value[8][0]);
    const data = new Float32Array(new Uint8Array(content).buffer);
    return { shape: fields(shape)[2].map((dim) => fields(dim)[1][0]), data };
  },
  MatMul(attrs, a, b) {
    const [rows, inner] = a.shape, columns = b.shape[1], data = new Float32Array(rows * columns);
    for (let i = 0; i < rows; i++)
      for (let j = 0; j < columns; j++)
        for (let k = 0; k < inner; k++) data[i * columns + j] += a.data[i * inner + k] * b.data[k * columns + j];
    return { shape: [rows, columns], data };
  },
  BiasAdd: (attrs, x, bias) => each(x, (value, at) => value + bias.data[at % bias.data.length]),
  LeakyRelu(attrs, x) {
    const alpha = 0.2;
    return each(x, (value) => (value > 0 ? value : alpha * value));
  },
};

exports.run = (graph, values) => {
  const nodes = new Map(fields(graph)[1].map(fields).map((node) => [`${node[1]}`, node]));
  return function valueOf(name) {
    if (!values.has(name)) {
      const { 2: op, 3: inputs = [], 5: pairs = [] } = nodes.get(name);
      if (!OPS[op]) throw { lacking: `${op}` };
      const attrs = Object.fromEntries(pairs.map(fields).map((p) => [p[1], fields(p[2][0])]));
      values.set(name, OPS[op](attrs, ...inputs.map(String).map(valueOf)));
    }
    return values.get(name);
  };
};
