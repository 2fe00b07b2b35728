import dev.clmlc.Model;
import dev.clmlc.Module;
import dev.clmlc.Tensor;
import dev.clmlc.Workspace;

import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;

/** RunTimes MODEL INPUT...: prints the median microseconds of a run, as run_times.c does. */
public final class RunTimes {
    private static final int WARM_UP = 3000, RUNS = 3000;

    public static void main(String[] words) throws IOException {
        try (Workspace workspace = new Workspace(new File(System.getenv("CLMLC_CACHE_DIR")));
                Model model = Model.open(new File(words[0]));
                Module module = workspace.load(model)) {
            Map<String, ByteBuffer> inputs = new HashMap<>();
            for (Tensor input : module.getInputs()) {
                byte[] bytes = Files.readAllBytes(Path.of(words[1 + inputs.size()]));
                inputs.put(input.getName(), input.allocate().put(bytes).flip());
            }
            ByteBuffer output = module.getOutputs().get(0).allocate();
            long[] times = new long[WARM_UP + RUNS];
            for (int run = 0; run < times.length; run++) {
                long start = System.nanoTime();
                module.run(inputs, output);
                times[run] = System.nanoTime() - start;
            }
            Arrays.sort(times, WARM_UP, times.length);
            System.out.println(times[WARM_UP + RUNS / 2] / 1e3);
        }
    }
}
