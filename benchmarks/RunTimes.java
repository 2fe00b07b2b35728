import dev.clmlc.Entry;
import dev.clmlc.Model;
import dev.clmlc.Module;
import dev.clmlc.Tensor;
import dev.clmlc.Workspace;

import java.io.File;
import java.lang.reflect.Field;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.Map;

/**
 * RunTimes FOLDER: prints the median microseconds of a run of FOLDER/m.clmlc through Java, through
 * clmlc_run_with, and through clmlc_set_input, clmlc_run and clmlc_get_output.
 *
 * <p>They take turns on one module and the same buffers. Between processes, a CPU driver's copies
 * differ by more than all that Java adds.
 */
public final class RunTimes {
    private static final int TURNS = 60, RUNS_A_TURN = 100, RUNS = TURNS * RUNS_A_TURN;

    private static native long timeInC(long module, ByteBuffer[] buffers, boolean copies);

    public static void main(String[] words) throws Exception {
        System.loadLibrary("run_times");
        try (Workspace workspace = new Workspace(new File(words[0]));
                Model model = Model.open(new File(words[0], "m.clmlc"));
                Module module = workspace.load(model)) {
            Map<String, ByteBuffer> inputs = new LinkedHashMap<>();
            for (Tensor input : module.getInputs()) {
                byte[] bytes = Files.readAllBytes(Path.of(words[0], input.getName()));
                ByteBuffer given = input.allocate().put(bytes).flip();
                inputs.put(input.getName(), given.slice().order(given.order()));
            }
            for (long[] times : measure(module, inputs, module.getOutputs().get(0).allocate())) {
                // The first half warms up the JVM and the device.
                Arrays.sort(times, RUNS / 2, RUNS);
                System.out.println(times[RUNS * 3 / 4] / 1e3);
            }
        }
    }

    private static long[][] measure(
            Module module, Map<String, ByteBuffer> inputs, ByteBuffer output)
            throws ReflectiveOperationException {
        Field field = Entry.class.getDeclaredField("pointer");
        field.setAccessible(true);
        long pointer = field.getLong(module);
        ByteBuffer[] buffers = inputs.values().toArray(new ByteBuffer[inputs.size() + 1]);
        buffers[inputs.size()] = output;
        long[][] times = new long[3][RUNS];
        for (int first = 0; first < RUNS; first += RUNS_A_TURN) {
            for (int way = 0; way < times.length; way++) {
                for (int run = first; run < first + RUNS_A_TURN; run++) {
                    times[way][run] =
                            way == 0
                                    ? timeInJava(module, inputs, output)
                                    : timeInC(pointer, buffers, way == 2);
                }
            }
        }
        return times;
    }

    private static long timeInJava(
            Module module, Map<String, ByteBuffer> inputs, ByteBuffer output) {
        long start = System.nanoTime();
        module.run(inputs, output);
        return System.nanoTime() - start;
    }
}
