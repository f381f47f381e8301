// Reads a binary GraphDef into the form that TensorFlow.js's converter writes: JSON, and weights.
const fs = require("fs");
const protobuf = require("protobufjs");
const { fromBytes, fromHalf } = require("./tensors");

const schema = protobuf.loadSync(`${__dirname}/graph.proto`);
const Graph = schema.lookupType("Graph");

// For each of TensorFlow's dtype numbers: its name, and the field that lists a constant's values.
const TYPES = {
  1: ["float32", "floatVal"], 2: ["float64", "doubleVal"], 3: ["int32", "intVal"],
  4: ["uint8", "intVal"], 6: ["int8", "intVal"], 7: ["string", "stringVal"],
  8: ["complex64", "scomplexVal"], 9: ["int64", "int64Val"], 10: ["bool", "boolVal"],
  18: ["complex128", "dcomplexVal"], 19: ["float16", "halfVal"], 20: ["resource"], 21: ["variant"],
  5: ["int16"], 14: ["bfloat16"], 17: ["uint16"], 22: ["uint32"], 23: ["uint64"],
};

const dtypeName = (type) => TYPES[type % 100]?.[0] ?? `dtype ${type}`; // A reference type adds 100.

function readGraph(file) {
  const options = { longs: Number, bytes: String, arrays: true, objects: true };
  const graph = Graph.toObject(Graph.decode(fs.readFileSync(file)), options);
  const functions = graph.library?.function ?? [];
  functions.forEach(prefixConstants);
  const nodes = [...graph.node, ...functions.flatMap((body) => body.nodeDef)];
  for (const { shape, list, tensor } of nodes.flatMap((node) => Object.values(node.attr))) {
    // Protocol buffers leave out a size of 0.
    for (const each of [shape, tensor?.tensorShape, ...(list?.shape ?? [])]) {
      each?.dim.forEach((dim) => (dim.size ??= 0));
    }
  }
  return { topology: { ...graph, versions: {} }, nodes };
}

// Renames a function's constants, because the weights of all functions share one namespace.
function prefixConstants({ signature, nodeDef, ret }) {
  const constants = new Set(nodeDef.filter((node) => node.op === "Const").map((node) => node.name));
  const renamed = (edge) =>
    edge.replace(/[^^:]+/, (name) => (constants.has(name) ? `${signature.name}/${name}` : name));
  for (const node of nodeDef) [node.name, ...node.input] = [node.name, ...node.input].map(renamed);
  for (const key in ret) ret[key] = renamed(ret[key]);
}

function constant({ attr: { value: { tensor } } }) {
  const [dtype, field] = TYPES[tensor.dtype];
  const shape = (tensor.tensorShape?.dim ?? []).map((dim) => dim.size);
  if (tensor.tensorContent) {
    return { dtype, shape, values: fromBytes(dtype, Buffer.from(tensor.tensorContent, "base64")) };
  }
  // If the list is shorter than the tensor, its last value fills the rest.
  const listed = tensor[field], width = dtype.startsWith("complex") ? 2 : 1;
  const convert = { float16: fromHalf, string: (text) => Buffer.from(text || "", "base64") }[dtype];
  const length = shape.reduce((product, size) => product * size, width);
  const value = (_, at) => listed[at] ?? listed[listed.length - width + (at % width)] ?? 0;
  return { dtype, shape, values: Array.from({ length }, value).map(convert ?? Number) };
}

function dtypesOf({ attr }) {
  const types = Object.values(attr).flatMap(({ type, list }) => type ?? list?.type ?? []);
  return types.map(dtypeName);
}

module.exports = { readGraph, constant, dtypesOf };
