import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;

/** Reads a fixture's text files by exactly the rules of Deeplearning4j's own tests. */
final class TextFixture {
  private final Path folder;
  private final Map<String, String> dtypes = new HashMap<>();

  TextFixture(Path folder) throws IOException {
    this.folder = folder;
    for (String line : Files.readAllLines(folder.resolve("dtypes"))) {
      String[] words = line.split(" ");
      dtypes.put(words[0], words[1]);
    }
  }

  /** The arrays of `placeholder`, `prediction` or `prediction_inbw`, by the stems of their files. */
  Map<String, INDArray> arrays(String role) throws IOException {
    var arrays = new TreeMap<String, INDArray>();
    String ending = "." + role + ".csv";
    try (var files = Files.walk(folder)) {
      for (Path file : files.filter(file -> file.toString().endsWith(ending)).toList()) {
        String stem = folder.relativize(file).toString().replace(ending, "");
        List<String> sizes = Files.readAllLines(folder.resolve(stem + "." + role + ".shape"));
        long[] shape = sizes.stream().mapToLong(Long::parseLong).toArray();
        String text = Files.readString(file, ISO_8859_1);
        arrays.put(stem, parse(text, dtypes.getOrDefault(stem, "float32"), shape));
      }
    }
    return arrays;
  }

  /** Converts the stem of a file's name to the tensor's name in the graph. */
  static String tensorName(String stem) {
    return stem.replace("____", "/").replaceFirst("\\.0$", "").replaceFirst("\\.(\\d+)$", ":$1");
  }

  private static INDArray parse(String text, String dtype, long[] shape) {
    if (dtype.equals("string")) {
      return Nd4j.create(shape.length == 0 ? List.of(text) : List.of(text.split("\n")), shape);
    }
    DataType type = dtype.equals("bfloat16") ? DataType.BFLOAT16 : DataType.fromNumpy(dtype);
    if (text.isEmpty()) {
      return Nd4j.create(type, shape);
    }
    INDArray values;
    if (type.isFPType()) {
      values = Nd4j.createFromArray(text.lines().mapToDouble(Double::parseDouble).toArray());
    } else if (type == DataType.BOOL) {
      var isTrue = List.of("1", "true");
      values = Nd4j.createFromArray(text.lines().map(isTrue::contains).toArray(Boolean[]::new));
    } else {
      values = Nd4j.createFromArray(text.lines().mapToLong(Long::parseLong).toArray());
    }
    return values.castTo(type).reshape('c', shape);
  }
}
