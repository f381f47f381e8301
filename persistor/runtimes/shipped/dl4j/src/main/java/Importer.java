import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;
import java.util.TreeSet;
import java.util.regex.Pattern;
import kotlin.NotImplementedError;
import org.apache.commons.lang3.exception.ExceptionUtils;
import org.nd4j.autodiff.samediff.SameDiff;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.samediff.frameworkimport.tensorflow.importer.TensorflowFrameworkImporter;
import org.nd4j.shade.jackson.databind.JsonNode;
import org.nd4j.shade.jackson.databind.ObjectMapper;
import org.tensorflow.framework.GraphDef;
import org.tensorflow.framework.NodeDef;

/**
 * Answers persistor's requests with ND4J's TensorFlow importer. The answers go to the file that its
 * argument names, since ND4J's native code prints to standard output.
 */
public final class Importer {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final TensorflowFrameworkImporter ND4J = newImporter();
  private static final List<DataType> EXAMPLE_TYPES =
      List.of(DataType.FLOAT, DataType.DOUBLE, DataType.INT32, DataType.INT64);
  private static final Pattern LACKING_TYPE = Pattern.compile("DT_(COMPLEX|Q).*");
  private static final Pattern FAILED_NODE = Pattern.compile("Op (?:\\S+ )?with name (\\S+)");
  // These two are kept for the later runs of a fixture.
  private static GraphDef graph;
  private static SameDiff model;

  public static void main(String[] arguments) throws IOException {
    // ND4J prints whole graphs here, which would hide the error messages of its native code.
    System.setOut(new PrintStream(OutputStream.nullOutputStream()));
    var answers = new PrintStream(arguments[0], UTF_8);
    var requests = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String line; (line = requests.readLine()) != null; ) {
      Map<String, Object> answer;
      try {
        answer = answer(JSON.readTree(line));
      } catch (Exception | StackOverflowError | NotImplementedError error) {
        var node = FAILED_NODE.matcher(ExceptionUtils.getStackTrace(error));
        String message = ExceptionUtils.getRootCauseMessage(error);
        answer = Map.of("status", "error", "message", message, "node", node.find() ? node.group(1) : "");
      }
      answers.println(JSON.writeValueAsString(answer));
      answers.flush();
    }
  }

  static SameDiff load(GraphDef graph, Map<String, INDArray> inputs) {
    // The importer runs each op on example inputs as it reads it, and invents any missing example.
    // It throws for an empty example, and for examples of some other dtypes.
    var examples = new HashMap<>(inputs);
    examples.values().removeIf(array -> array.isEmpty() || !EXAMPLE_TYPES.contains(array.dataType()));
    return ND4J.importFromGraph(graph, examples);
  }

  private static Map<String, Object> answer(JsonNode request) throws IOException {
    if (request.get("run").asInt() == 0 || model == null) {
      model = null;
      graph = GraphDef.parseFrom(Files.readAllBytes(path(request.get("graph"))));
      var unsupported = unsupported(graph);
      if (unsupported != null) {
        return unsupported;
      }
    }
    var inputs = new HashMap<String, INDArray>();
    for (NodeDef node : graph.getNodeList()) {
      if (request.get("inputs").has(node.getName())) {
        INDArray array = TensorFiles.read(path(request.get("inputs").get(node.getName())));
        boolean isWidened = node.getAttrOrThrow("dtype").getType().name().equals("DT_BFLOAT16");
        inputs.put(node.getName(), isWidened ? array.castTo(DataType.BFLOAT16) : array);
      }
    }
    if (model == null) {
      model = load(graph, inputs);
    }
    var results = model.output(inputs, request.get("outputs").findValuesAsText("name"));
    for (JsonNode output : request.get("outputs")) {
      String name = output.get("name").asText();
      INDArray array = Objects.requireNonNull(results.get(name), "ND4J gave no array for " + name);
      if (array.dataType() == DataType.FLOAT && output.get("dtype").asText().equals("bfloat16")) {
        // The protocol would round it to bfloat16, which would hide ND4J's wrong dtype.
        throw new IllegalStateException("ND4J returned float32 instead of bfloat16 for " + name);
      }
      TensorFiles.write(array, path(output.get("file")));
    }
    return Map.of("status", "ok");
  }

  /** Returns the answer for a graph with an op or a dtype that ND4J lacks, or else null. */
  static Map<String, Object> unsupported(GraphDef graph) {
    var ops = new TreeSet<String>();
    var types = new TreeSet<String>();
    for (NodeDef node : graph.getNodeList()) {
      if (!ND4J.getRegistry().hasMappingOpProcess(node.getOp())) {
        ops.add(node.getOp());
      }
      for (var attribute : node.getAttrMap().values()) {
        if (LACKING_TYPE.matcher(attribute.getType().name()).matches()) {
          types.add(attribute.getType().name().substring("DT_".length()).toLowerCase(Locale.ROOT));
          ops.add(node.getOp());
        }
      }
    }
    if (ops.isEmpty()) {
      return null;
    }
    ops.removeAll(List.of("Const", "Placeholder"));
    String reason = types.isEmpty() ? "" : "ND4J has no " + String.join(" or ", types);
    return Map.of("status", "unsupported", "ops", ops, "reason", reason);
  }

  /** Hides most jars from the importer, which would spend most of its start scanning them. */
  private static TensorflowFrameworkImporter newImporter() {
    var entries = new ArrayList<>(List.of(System.getProperty("java.class.path").split(":")));
    entries.removeIf(entry -> entry.endsWith(".jar") && !entry.contains("samediff-import"));
    System.setProperty("java.class.path", String.join(":", entries));
    return new TensorflowFrameworkImporter();
  }

  private static Path path(JsonNode text) {
    return Path.of(text.asText());
  }
}
