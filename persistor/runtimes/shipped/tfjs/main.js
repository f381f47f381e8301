// Runs TensorFlow.js for persistor. It reads one JSON request per line, and prints one answer for it.
console.log = console.info = console.error; // Standard output is for the answers alone.

const fs = require("fs");
const path = require("path");
const readline = require("readline");
const tf = require("@tensorflow/tfjs-core");
const { GraphModel, loadGraphModel } = require("@tensorflow/tfjs-converter");
require("@tensorflow/tfjs-backend-cpu");
const { readGraph, constant, dtypesOf } = require("./graph");
const tensors = require("./tensors");

// The dtypes that TensorFlow.js knows, each with the one that it computes in.
const HELD_AS = {
  float16: "float32", float32: "float32", float64: "float32",
  int8: "int32", uint8: "int32", int32: "int32", int64: "int32",
  complex64: "complex64", complex128: "complex64",
  bool: "bool", string: "string", resource: "resource", variant: "variant",
};
const REJECTION = /not (yet |currently )?(support|implemented)|unsupported|only supports?|tensor, but got \w+ tensor/i;

class Unsupported extends Error {
  constructor(nodes, reason = "") {
    super(reason);
    const computing = nodes.filter(({ op }) => !["Const", "Placeholder", "Identity"].includes(op));
    this.ops = (computing.length ? computing : nodes).map(({ op }) => op);
  }
}

function toTensor({ dtype, shape, values }, takers) {
  const held = HELD_AS[dtype];
  if (held === "string") return tf.tensor(values.map((v) => new Uint8Array(v)), shape, held);
  const Holder = { int32: Int32Array, bool: Uint8Array }[held] ?? Float32Array;
  const narrow = dtype === "int64" ? Holder.from(values, Number) : new Holder(values);
  const isLost = (value, at) =>
    held === "int32" ? value != values[at] : Number.isFinite(values[at]) && !Number.isFinite(value);
  if (held !== dtype && narrow.some(isLost)) {
    throw new Unsupported(takers(), `TensorFlow.js holds ${dtype} as ${held}, and a value does not fit`);
  }
  if (held !== "complex64") return tf.tensor(narrow, shape, held);
  const part = (odd) => tf.tensor(narrow.filter((_, at) => at % 2 === odd), shape);
  return tf.complex(part(0), part(1));
}

// Returns the dtype that TensorFlow.js computes in, for those of `dtypes` that it lacks.
const narrowedOf = (dtypes) =>
  Object.fromEntries(dtypes.filter((d) => HELD_AS[d] && HELD_AS[d] !== d).map((d) => [d, HELD_AS[d]]));

// The last model that was loaded. It serves a fixture's later runs, and all the cases of a target.
let loaded = {};

async function loadModelJson(file) {
  const json = JSON.parse(fs.readFileSync(file, "utf8").replace(/^\uFEFF/, ""));
  const shard = (name) => {
    const place = path.join(path.dirname(file), name);
    if (!fs.existsSync(place)) throw new Error(`the weight file ${name} is missing. Put it next to ${path.basename(file)}.`);
    return fs.readFileSync(place);
  };
  const weights = async (groups) => [
    groups.flatMap((group) => group.weights),
    new Uint8Array(Buffer.concat(groups.flatMap((group) => group.paths.map(shard)))).buffer,
  ];
  const model = await loadGraphModel({ load: () => tf.io.getModelArtifactsForJSON(json, weights) });
  return { model, nodes: [] };
}

// Returns a function that finds the node `name` and the nodes that read it.
const takersOf = (name, nodes) => () =>
  nodes.filter((node) => [node.name, ...node.input].some((edge) => edge.split(":")[0] === name));
const toTensors = (pairs, nodes) =>
  Object.fromEntries(pairs.map(([name, values]) => [name, toTensor(values, takersOf(name, nodes))]));

function loadGraphDef(file) {
  const { topology, nodes } = readGraph(file);
  const unknown = (node) => dtypesOf(node).filter((dtype) => !HELD_AS[dtype]);
  const [lacking] = nodes.flatMap(unknown);
  if (lacking) {
    throw new Unsupported(nodes.filter((node) => unknown(node).length), `TensorFlow.js has no ${lacking}`);
  }
  const constants = nodes.filter(({ op }) => op === "Const").map((node) => [node.name, constant(node)]);
  const model = new GraphModel({});
  model.loadWithWeightMap({ modelTopology: topology }, toTensors(constants, nodes));
  return { model, nodes };
}

async function load(file) {
  if (loaded.file !== file) {
    const old = loaded.model;
    loaded = {};
    old?.dispose();
    loaded = { file, ...(await (/\.json$/i.test(file) ? loadModelJson : loadGraphDef)(file)) };
    Object.values(loaded.model.weights).flat().forEach(tf.keep);
  }
  return loaded;
}

// Rejects ops that TensorFlow.js lacks, and records the running node, since its errors name none.
function watch(model, state) {
  const { graph } = model.executor;
  const nodes = [graph, ...Object.values(graph.functions)].flatMap((g) => Object.values(g.nodes));
  const lacking = nodes.filter((node) => !node.category);
  if (lacking.length) throw new Unsupported(lacking);
  for (const node of nodes) {
    const category = (node.knownCategory ??= node.category);
    Object.defineProperty(node, "category", { configurable: true, get: () => ((state.node = node), category) });
  }
}

async function execute(model, feeds, names) {
  try {
    return model.execute(feeds, names);
  } catch (error) {
    if (!error.message.includes("executeAsync")) throw error;
    return model.executeAsync(feeds, names);
  }
}

async function run({ graph, inputs, outputs }, state) {
  const { model, nodes } = await load(graph);
  const given = Object.entries(inputs).map(([name, place]) => [name, tensors.read(place)]);
  const feeds = toTensors(given, nodes);
  // An op such as Where returns int64, although no attribute of the graph names that dtype.
  const ends = [...given.map(([, values]) => values), ...outputs];
  const narrowed = narrowedOf([...nodes.flatMap(dtypesOf), ...ends.map(({ dtype }) => dtype)]);
  watch(model, state);
  const results = [await execute(model, feeds, outputs.map(({ name }) => name))].flat();
  state.node = undefined;
  for (const [at, { name, dtype, file }] of outputs.entries()) {
    const result = results[at];
    if (!result) throw new Error(`TensorFlow.js gives no tensor for '${name}'`);
    const values = await (result.dtype === "string" ? result.bytes() : result.data());
    if (values.length !== result.size * (result.dtype === "complex64" ? 2 : 1)) {
      throw new Error(`TensorFlow.js gives '${name}' the shape [${result.shape}] and ${values.length} values`);
    }
    // persistor casts it to the graph's dtype if every value fits. Only float64 is written directly,
    // because a float32 tensor that Cast made from int32 can hold values that float32 would round.
    const written = dtype === "float64" && result.dtype === "float32" ? dtype : result.dtype;
    tensors.write(file, { dtype: written, shape: result.shape, values });
  }
  return { status: "ok", narrowed };
}

async function answer(request) {
  const state = {};
  tf.engine().startScope();
  try {
    return await run(request, state);
  } catch (error) {
    const { message } = error, { name, op } = state.node ?? {};
    const ops = error.ops ?? (op && REJECTION.test(message) && [op]);
    return ops ? { status: "unsupported", ops, reason: message } : { status: "error", message, node: name, op };
  } finally {
    tf.engine().endScope();
  }
}

(async () => {
  tf.enableProdMode(); // Otherwise it prints advice to install its native backend.
  await tf.setBackend("cpu");
  for await (const line of readline.createInterface({ input: process.stdin })) {
    process.stdout.write(`${JSON.stringify(await answer(JSON.parse(line)))}\n`);
  }
})();
