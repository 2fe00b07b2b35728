import dev.clmlc.*;

import java.io.File;

/** Support MODEL CACHE: prints why the model cannot run, and what a load at low priority says. */
public final class Support {
    public static void main(String[] words) {
        try (Model model = Model.open(new File(words[0]))) {
            System.out.println("asked: " + model.whyUnsupported());
            Workspace.Options options = new Workspace.Options().setPriority(Workspace.Hint.LOW);
            options.setPerformance(Workspace.Hint.HIGH);
            try (Workspace workspace = new Workspace(new File(words[1]), options)) {
                workspace.load(model).close();
                Device device = workspace.getDevice();
                System.out.println("loaded: " + device.getKind() + " " + device.getAdrenoModel());
            }
        } catch (ClmlcException error) {
            System.out.println(error.getKind() + ": " + error.getMessage());
        }
    }
}
