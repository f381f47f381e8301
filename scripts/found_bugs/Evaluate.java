import java.util.Arrays;
import java.util.Map;
import java.util.Scanner;
import org.nd4j.samediff.frameworkimport.tensorflow.importer.TensorflowFrameworkImporter;

/** Reads a tensor's name and a graph's path, a line each, and prints that tensor's shape and values. */
public class Evaluate {
  public static void main(String[] arguments) {
    var importer = new TensorflowFrameworkImporter();
    for (var lines = new Scanner(System.in); lines.hasNextLine(); ) {
      String name = lines.nextLine();
      var y = importer.runImport(lines.nextLine(), Map.of(), false).outputSingle(Map.of(), name);
      var values = new String[y.isEmpty() ? 0 : (int) y.length()];
      Arrays.setAll(values, i -> y.dataType().isFPType() ? "" + y.getDouble(i) : "" + y.getLong(i));
      System.out.println("y = [" + Arrays.toString(y.shape()) + ", " + Arrays.toString(values) + "]");
    }
  }
}
