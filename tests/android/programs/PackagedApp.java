import dev.clmlc.ClmlcException;
import dev.clmlc.Model;
import dev.clmlc.Module;
import dev.clmlc.Tensor;
import dev.clmlc.Workspace;

import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Collections;

/** Runs m.clmlc on in0.bin, and has jni.c construct each class that it knows. */
final class PackagedApp {
    public static void main(String[] arguments) throws IOException {
        File folder = new File(arguments[0]);
        try (Workspace workspace = new Workspace(Checks.CACHE);
                Model model = Model.open(new File(folder, "m.clmlc"));
                Module module = workspace.load(model)) {
            Tensor output = module.getOutputs().get(0);
            ByteBuffer input = Checks.read(folder, "in0.bin"), result = output.allocate();
            module.run(input, result);
            Checks.write(folder, "result.bin", result);
            System.out.println(output.getName());
            System.out.println(workspace.getDevice().getKind());
            System.out.println(module.profile(Collections.singletonMap("x0", input)).size());
        }
        try {
            Model.open(new File(folder, "in0.bin"));
        } catch (ClmlcException error) {
            System.out.println(error.getKind());
        }
    }
}
