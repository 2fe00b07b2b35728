import dev.clmlc.*;
import dev.clmlc.Module;

import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

/** Lifetimes MODEL ROUNDS: opens, uses and closes everything, and checks that nothing is left. */
public final class Lifetimes {
    /** In counted_heap.c. */
    static native long blocks();

    static long mappings(File file) throws IOException {
        List<String> lines = Files.readAllLines(Path.of("/proc/self/maps"));
        return lines.stream().filter(line -> line.endsWith(file.getPath())).count();
    }

    static List<Long> held(File file) throws IOException {
        return List.of(blocks(), mappings(file), (long) Checks.descriptorOf(file));
    }

    public static void main(String[] words) throws Exception {
        File file = new File(words[0]);
        for (int round = 0; round < Integer.parseInt(words[1]); round++) {
            Workspace workspace = new Workspace(Checks.CACHE);
            Model model = Model.open(file);
            AutoCloseable[] all = {workspace, model, use(workspace, model)};
            assert blocks() > 0 && mappings(file) == 1 && Checks.descriptorOf(file) >= 0;
            for (int i = 0; i < 3; i++) all[(round + i) % 3].close();
            Checks.equal(held(file), List.of(0L, 0L, -1L));
        }
        // What nobody closed is freed when something is next opened.
        use(new Workspace(Checks.CACHE), Model.open(file));
        for (int tries = 0; tries < 500 && blocks() > 0; tries++) {
            System.gc();
            Thread.sleep(10);
            Model.open(file).close();
        }
        Checks.equal(held(file), List.of(0L, 0L, -1L));
    }

    static AutoCloseable use(Workspace workspace, Model model) {
        if (!model.getState().isEmpty()) {
            Generator generator = new Generator(workspace, model);
            // It is closed with a step in flight.
            generator.generate(new int[] {1, 5}, new Sampling()).iterator().hasNext();
            return generator;
        }
        Module module = workspace.load(model);
        Tensor x = module.getInputs().get(0), y = module.getOutputs().get(0);
        module.run(x.allocate(), y.allocate());
        module.profile(Map.of(x.getName(), x.allocate()));
        Checks.fails(ClmlcException.class, "bytes", () -> module.run(y.allocate(), x.allocate()));
        return module;
    }
}
