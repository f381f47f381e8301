import static java.nio.ByteOrder.LITTLE_ENDIAN;
import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.IOException;
import java.lang.ref.Reference;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Map;
import java.util.regex.Pattern;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.LongPointer;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.shade.guava.collect.ImmutableBiMap;
import org.nd4j.shade.jackson.databind.ObjectMapper;

/**
 * Reads and writes the protocol's files: .npy for numbers, and JSON for strings. It copies bytes
 * itself, so that a bug in ND4J's .npy code is not mistaken for a bug in the importer. An array is
 * written with exactly the dtype and shape that ND4J gave it.
 */
final class TensorFiles {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final byte[] MAGIC = "\u0093NUMPY\1\0".getBytes(ISO_8859_1);
  private static final Pattern HEADER = Pattern.compile("'descr': '(.+?)'.*'shape': \\((.*?)\\)");
  private static final ImmutableBiMap<String, DataType> TYPES =
      ImmutableBiMap.<String, DataType>builder()
          .put("|b1", DataType.BOOL)
          .put("|i1", DataType.INT8).put("<i2", DataType.INT16)
          .put("<i4", DataType.INT32).put("<i8", DataType.INT64)
          .put("|u1", DataType.UINT8).put("<u2", DataType.UINT16)
          .put("<u4", DataType.UINT32).put("<u8", DataType.UINT64)
          .put("<f2", DataType.FLOAT16).put("<f4", DataType.FLOAT).put("<f8", DataType.DOUBLE)
          .put("|V2", DataType.BFLOAT16) // NumPy saves bfloat16 as two raw bytes.
          .build();

  static INDArray read(Path file) throws IOException {
    return file.toString().endsWith(".json") ? readStrings(file) : readNumbers(file);
  }

  static void write(INDArray array, Path file) throws IOException {
    if (array.isEmpty() && array.rank() == 0) {
      throw new IllegalStateException("ND4J returned an empty array without a shape");
    }
    long[] shape = array.shape();
    if (array.dataType() == DataType.UTF8) {
      JSON.writeValue(file.toFile(), Map.of("shape", shape, "base64", strings(array)));
      return;
    }
    String sizes = Arrays.stream(shape).mapToObj(size -> size + ",").reduce("", String::concat);
    String descr = TYPES.inverse().get(array.dataType());
    String header = "{'descr': '" + descr + "', 'fortran_order': False, 'shape': (" + sizes + ")}\n";
    try (var stream = Files.newOutputStream(file)) {
      stream.write(MAGIC);
      stream.write(new byte[] {(byte) header.length(), (byte) (header.length() >> 8)});
      stream.write(header.getBytes(ISO_8859_1));
      stream.write(bytes(array));
    }
  }

  private static INDArray fromBytes(ByteBuffer bytes, DataType type, long[] shape) {
    INDArray array = Nd4j.create(type, shape);
    if (bytes.hasRemaining()) {
      memory(array).put(bytes.array(), bytes.position(), bytes.remaining());
    }
    return array;
  }

  private static byte[] bytes(INDArray array) {
    if (array.isEmpty()) {
      return new byte[0];
    }
    INDArray dense = array.dup('c');
    byte[] bytes = new byte[Math.toIntExact(dense.length() * dense.dataType().width())];
    memory(dense).get(bytes);
    Reference.reachabilityFence(dense); // Otherwise its memory may be freed during the copy.
    return bytes;
  }

  private static INDArray readNumbers(Path file) throws IOException {
    var content = ByteBuffer.wrap(Files.readAllBytes(file)).order(LITTLE_ENDIAN);
    byte[] text = new byte[content.position(MAGIC.length).getChar()];
    content.get(text);
    var header = HEADER.matcher(new String(text, ISO_8859_1)).results().findFirst().orElseThrow();
    var sizes = Pattern.compile("\\d+").matcher(header.group(2)).results();
    long[] shape = sizes.mapToLong(size -> Long.parseLong(size.group())).toArray();
    return fromBytes(content, TYPES.get(header.group(1)), shape);
  }

  private static INDArray readStrings(Path file) throws IOException {
    var content = JSON.readTree(file.toFile());
    var strings = new ArrayList<String>();
    for (var encoded : content.get("base64")) {
      // ND4J keeps only the low byte of each char, so each byte becomes a char.
      strings.add(new String(encoded.binaryValue(), ISO_8859_1));
    }
    long[] shape = JSON.treeToValue(content.get("shape"), long[].class);
    return strings.isEmpty() ? Nd4j.create(DataType.UTF8, shape) : Nd4j.create(strings, shape);
  }

  /** getString would replace what is not UTF-8. The memory holds n + 1 offsets, then the bytes. */
  private static byte[][] strings(INDArray array) {
    var strings = new byte[array.isEmpty() ? 0 : (int) array.length()][];
    for (int i = 0; i < strings.length; i++) {
      var offsets = new LongPointer(memory(array));
      strings[i] = new byte[Math.toIntExact(offsets.get(i + 1) - offsets.get(i))];
      memory(array).position(Long.BYTES * (strings.length + 1L) + offsets.get(i)).get(strings[i]);
    }
    Reference.reachabilityFence(array);
    return strings;
  }

  private static BytePointer memory(INDArray array) {
    return new BytePointer(array.data().addressPointer()).capacity(0);
  }
}
