import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;
import static org.junit.Assume.assumeFalse;
import static org.junit.Assume.assumeTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Objects;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.junit.runners.Parameterized;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.shade.jackson.databind.JsonNode;
import org.nd4j.shade.jackson.databind.ObjectMapper;
import org.tensorflow.framework.GraphDef;

/** Compares each fixture under `-Dgolden=FOLDER` with what ND4J computes, without Python. */
@RunWith(Parameterized.class)
public class GoldenTest {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final Path GOLDEN =
      Path.of(Objects.requireNonNull(System.getProperty("golden"), "Pass -Dgolden=FOLDER."));

  @Parameterized.Parameter public String name;

  @Parameterized.Parameters(name = "{0}")
  public static List<String> names() throws IOException {
    var names = new ArrayList<String>();
    try (var files = Files.walk(GOLDEN)) {
      for (Path record : files.filter(file -> file.endsWith("fixture.json")).sorted().toList()) {
        if (isForJava(record)) {
          names.add(GOLDEN.relativize(record.getParent()).toString());
        }
      }
    }
    return names;
  }

  /** Java's tests need the graph in the fixture's folder, text files, and comparison by values. */
  private static boolean isForJava(Path record) throws IOException {
    for (JsonNode tensor : JSON.readTree(record.toFile()).get("tensors")) {
      String comparison = tensor.path("tolerance").path("compare").asText("values");
      if (!tensor.get("file").asText().endsWith(".csv") || !comparison.equals("values")) {
        return false;
      }
    }
    return Files.exists(record.resolveSibling("frozen_model.pb"));
  }

  /** Writes the tensors that it read to target/loaded, so that Python can check them. */
  @Test
  public void loads() throws IOException {
    var fixture = new TextFixture(GOLDEN.resolve(name));
    for (String role : List.of("placeholder", "prediction", "prediction_inbw")) {
      for (var entry : fixture.arrays(role).entrySet()) {
        String ending = entry.getValue().dataType() == DataType.UTF8 ? ".json" : ".npy";
        Path file = Path.of("target", "loaded", name, entry.getKey() + "." + role + ending);
        Files.createDirectories(file.getParent());
        TensorFiles.write(entry.getValue(), file);
      }
    }
  }

  @Test
  public void computes() throws IOException {
    // ND4J gets these wrong, and the JVM has died after them, which would lose every other result.
    assumeFalse("ND4J corrupts its memory", name.matches(".*StridedSlice/.*negative_stride.*"));
    Path folder = GOLDEN.resolve(name);
    var graph = GraphDef.parseFrom(Files.readAllBytes(folder.resolve("frozen_model.pb")));
    var unsupported = Importer.unsupported(graph);
    assumeTrue(String.valueOf(unsupported), unsupported == null);

    var fixture = new TextFixture(folder);
    var inputs = new HashMap<String, INDArray>();
    fixture.arrays("placeholder").forEach((stem, x) -> inputs.put(TextFixture.tensorName(stem), x));
    var goldens = fixture.arrays("prediction");
    assertFalse("no predictions", goldens.isEmpty());
    var outputs = goldens.keySet().stream().map(TextFixture::tensorName).toList();
    var results = Importer.load(graph, inputs).output(inputs, outputs);

    JsonNode record = JSON.readTree(folder.resolve("fixture.json").toFile());
    var tolerances = new HashMap<String, JsonNode>();
    record.get("tensors").forEach(t -> tolerances.put(t.get("file").asText(), t.get("tolerance")));
    goldens.forEach((stem, golden) -> {
      INDArray actual = results.get(TextFixture.tensorName(stem));
      assertMatches(stem, golden, actual, tolerances.get(stem + ".prediction.csv"));
    });
  }

  private static void assertMatches(String stem, INDArray golden, INDArray actual, JsonNode bounds) {
    assertEquals(stem + ": dtype", golden.dataType(), actual.dataType());
    assertArrayEquals(stem + ": shape", golden.shape(), actual.shape());
    long wrong = 0;
    for (long i = 0; i < golden.length(); i++) {
      wrong += agree(golden, actual, i, bounds) ? 0 : 1;
    }
    String count = stem + ": " + wrong + " of " + golden.length() + " values differ";
    assertTrue(count, wrong <= bounds.get("mismatch").asDouble() * golden.length());
  }

  private static boolean agree(INDArray golden, INDArray actual, long index, JsonNode bounds) {
    if (golden.dataType() == DataType.UTF8) {
      return golden.getString(index).equals(actual.getString(index));
    }
    if (!golden.dataType().isFPType()) {
      return golden.getLong(index) == actual.getLong(index);
    }
    double expected = golden.getDouble(index);
    double value = actual.getDouble(index);
    if (!Double.isFinite(expected)) {
      return Double.compare(expected, value) == 0;
    }
    double allowed = bounds.get("atol").asDouble() + bounds.get("rtol").asDouble() * Math.abs(expected);
    return Math.abs(value - expected) <= allowed;
  }
}
