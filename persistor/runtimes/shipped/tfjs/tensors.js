// Reads and writes the protocol's tensor files as {dtype, shape, values}.
// A complex number takes two places in `values`.
const fs = require("fs");

// NumPy's code for each dtype, and the array that holds its bytes.
const DTYPES = {
  bool: ["b1", Uint8Array], float16: ["f2", Uint16Array],
  float32: ["f4", Float32Array], float64: ["f8", Float64Array],
  complex64: ["c8", Float32Array], complex128: ["c16", Float64Array],
  int8: ["i1", Int8Array], int16: ["i2", Int16Array],
  int32: ["i4", Int32Array], int64: ["i8", BigInt64Array],
  uint8: ["u1", Uint8Array], uint16: ["u2", Uint16Array],
  uint32: ["u4", Uint32Array], uint64: ["u8", BigUint64Array],
};

function fromHalf(bits) {
  const exponent = (bits >> 10) & 31, fraction = (bits & 1023) / 1024, sign = bits >> 15 ? -1 : 1;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}

function fromBytes(dtype, bytes) {
  const values = new DTYPES[dtype][1](new Uint8Array(bytes).buffer);
  return dtype === "float16" ? Float32Array.from(values, fromHalf) : values;
}

function read(file) {
  const bytes = fs.readFileSync(file);
  if (file.endsWith(".json")) {
    const { shape, base64 } = JSON.parse(bytes);
    return { dtype: "string", shape, values: base64.map((text) => Buffer.from(text, "base64")) };
  }
  const start = 10 + bytes.readUInt16LE(8);
  const [, code, sizes] = bytes.toString("latin1", 10, start).match(/'[<|](\w+)'.*\((.*)\)/);
  const dtype = Object.keys(DTYPES).find((name) => DTYPES[name][0] === code);
  const shape = (sizes.match(/\d+/g) ?? []).map(Number);
  return { dtype, shape, values: fromBytes(dtype, bytes.subarray(start)) };
}

function write(file, { dtype, shape, values }) {
  if (dtype === "string") {
    const base64 = values.map((bytes) => Buffer.from(bytes).toString("base64"));
    return fs.writeFileSync(file, JSON.stringify({ shape, base64 }));
  }
  // A kernel can leave a fraction in an int32 tensor, or a 2 in a bool tensor. Casting that could
  // turn it into the golden, so such a tensor is written as float64, and fails.
  const fits = { int32: (value) => value === (value | 0), bool: (value) => value == 0 || value == 1 };
  const [code, Holder] = DTYPES[fits[dtype] && !values.every(fits[dtype]) ? "float64" : dtype];
  const data = Buffer.from(new Holder(values).buffer);
  const sizes = shape.map((size) => `${size},`).join("");
  const header = `{'descr': '<${code}', 'fortran_order': False, 'shape': (${sizes})}\n`;
  const start = Buffer.from(`\x93NUMPY\x01\x00..${header}`, "latin1");
  start.writeUInt16LE(header.length, 8);
  fs.writeFileSync(file, Buffer.concat([start, data]));
}

module.exports = { read, write, fromBytes, fromHalf };
