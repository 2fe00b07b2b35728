import dev.clmlc.*;
import dev.clmlc.ClmlcException.Kind;
import dev.clmlc.Module;

import java.io.File;
import java.io.FileInputStream;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.util.*;

/** Runs FOLDER SCENARIO WORDS: runs FOLDER/m.clmlc on files there, and writes the results there. */
public final class Runs {
    static File folder;

    public static void main(String[] words) throws Exception {
        folder = new File(words[0]);
        try (Workspace workspace = new Workspace(Checks.CACHE)) {
            if (words[1].equals("asset")) {
                asset(workspace, Long.parseLong(words[2]), Long.parseLong(words[3]));
                return;
            }
            try (Model model = Model.open(new File(folder, "m.clmlc"));
                    Module module = workspace.load(model)) {
                if (words[1].equals("stream")) stream(model, module);
                else if (words[1].equals("entries")) entries(model, module);
                else if (words[1].equals("camera")) camera(module);
                else for (int i = 0; i < Integer.parseInt(words[2]); i++) run(module, "" + i);
            }
        }
    }

    /** Reads the files TAG.input, writes TAG.output, and prints the shapes. */
    static void run(Entry entry, String tag) throws Exception {
        Map<String, ByteBuffer> inputs = new HashMap<>(), outputs = new LinkedHashMap<>();
        for (Tensor x : entry.getInputs()) {
            inputs.put(x.getName(), Checks.read(folder, tag + "." + x.getName()));
        }
        for (Tensor y : entry.getOutputs()) outputs.put(y.getName(), y.allocate());
        for (Tensor x : entry.getInputs()) {
            if (!x.isVarying() || !inputs.get(x.getName()).hasRemaining()) continue;
            Map<String, ByteBuffer> unflipped = new HashMap<>(inputs);
            unflipped.put(
                    x.getName(),
                    Checks.direct(4 * (int) x.getBytes()).put(inputs.get(x.getName()).duplicate()));
            Checks.fails(Kind.ARGUMENT, "flip()", () -> entry.run(unflipped, outputs));
        }
        for (Map.Entry<String, int[]> shape : entry.run(inputs, outputs).entrySet()) {
            Checks.write(folder, tag + "." + shape.getKey(), outputs.get(shape.getKey()));
            System.out.println(
                    tag + "." + shape.getKey() + " " + Arrays.toString(shape.getValue()));
        }
    }

    static void asset(Workspace workspace, long offset, long length) throws Exception {
        File apk = new File(folder, "app.apk");
        Model model;
        try (FileInputStream stream = new FileInputStream(apk)) {
            int descriptor = Checks.descriptorOf(apk);
            Checks.fails(Kind.ARTIFACT, "not a .clmlc", () -> Model.open(descriptor, 0, length));
            Checks.fails(Kind.ARTIFACT, "size is wrong", () -> Model.open(descriptor, offset, -1));
            Checks.fails(Kind.ARGUMENT, "file ends", () -> Model.open(descriptor, 1L << 40, 1));
            Checks.fails(Kind.ARGUMENT, "negative", () -> Model.open(descriptor, offset, -2));
            Checks.fails(
                    Kind.ARTIFACT, "Bad file descriptor", () -> Model.open(-1, offset, length));
            model = Model.open(descriptor, offset, length);
        }
        Checks.equal(Lifetimes.mappings(apk), 1L);
        Checks.equal(model.whyUnsupported(), null);
        Module module = workspace.load(model);
        System.out.println("peak " + model.peakMemory(workspace));
        model.close();
        workspace.close();
        Checks.equal(Lifetimes.mappings(apk), 0L);
        Checks.equal(module.getWarning(), null);
        run(module, "0");

        // Typed views, in the middle of larger buffers.
        Tensor x = module.getInputs().get(0), y = module.getOutputs().get(0);
        ByteBuffer given = Checks.read(folder, "1." + x.getName());
        ByteBuffer input = Checks.direct(given.limit() + 20).position(12).put(given).flip();
        ByteBuffer output = Checks.direct((int) y.getBytes() + 12);
        Buffer from = input.asFloatBuffer().asReadOnlyBuffer().position(3);
        Buffer to = output.asFloatBuffer().position(1).limit(output.limit() / 4 - 2);
        Checks.equal(module.run(from, to), y.getShape());
        Checks.equal(List.of(from.position(), to.position()), List.of(3, 1));
        Checks.write(folder, "padded", output);

        for (StepTime step : module.profile(Map.of(x.getName(), from))) {
            assert step.getMilliseconds() > 0 && step.getBackend().equals("opencl") : step;
            System.out.println("step " + step.getName());
        }
        module.close();
    }

    /** The model is recurrent() of streams.py. */
    static void stream(Model model, Module module) throws Exception {
        Map<String, ByteBuffer> paused = new HashMap<>();
        run(module, "0");
        run(module, "1");
        for (Tensor state : model.getState()) {
            paused.put(state.getName(), state.allocate());
            module.getState(state.getName(), paused.get(state.getName()));
            Checks.write(folder, "paused." + state.getName(), paused.get(state.getName()));
        }
        ByteBuffer x = module.input("x0").allocate(), y = module.getOutputs().get(0).allocate();
        ByteBuffer row = module.input("x3").allocate();
        Map<String, Buffer> inputs = Map.of("x0", x, "x3", row.asLongBuffer().put(0, 9));
        Checks.fails(Kind.RUN, "Gather", () -> module.run(inputs, y));
        row.putLong(0, 1);
        Checks.fails(Kind.STATE, "was lost", () -> module.run(inputs, y));
        paused.forEach(module::setState);
        // A refused call does not advance the state.
        Checks.fails(Kind.ARGUMENT, "not 4", () -> module.run(inputs, Checks.direct(4)));
        Checks.fails(
                Kind.ARGUMENT, "'x3' int64[] is missing", () -> module.run(Map.of("x0", x), y));
        Checks.fails(Kind.ARGUMENT, "in a map", () -> module.run(x, y));
        Checks.fails(Kind.ARGUMENT, "not 4", () -> module.setState("x1", Checks.direct(4)));
        Checks.fails(Kind.ARGUMENT, "no state 'h'", () -> module.getState("h", x));
        Checks.fails(
                Kind.ARGUMENT, "read-only", () -> module.getState("x2", row.asReadOnlyBuffer()));
        run(module, "2");
        module.reset();
        run(module, "3");
    }

    static void entries(Model model, Module module) throws Exception {
        for (Signature signature : model.getEntries()) {
            Entry entry = module.entry(signature.getName());
            Checks.equal(entry.getInputs(), signature.getInputs());
            run(entry, signature.getName());
        }
        Checks.fails(Kind.ARGUMENT, "no entry '\ud83d\ude00'", () -> module.entry("\ud83d\ude00"));
        Checks.equal(model.attachment("labels"), "cat\0dog".getBytes());
        Checks.equal(model.attachment("nought"), new byte[0]);
        Checks.fails(Kind.ARGUMENT, "'labels'", () -> model.attachment("other"));
        Checks.fails(Kind.ARGUMENT, "U+0000", () -> model.attachment("labels\0"));
    }

    /** U and V overlap, as a phone's do. The frame is 10 by 14, and the results are 7 by 9. */
    static void camera(Module module) throws Exception {
        ByteBuffer y = Checks.read(folder, "y").asReadOnlyBuffer(), vu = Checks.read(folder, "vu");
        ByteBuffer u = vu.duplicate().position(1).slice(), v = vu.limit(vu.limit() - 1).slice();
        Warp whole = Warp.ofFrame(10, 14, 7, 9, 270, true, Warp.Resize.LETTERBOX);
        Warp crop = Warp.ofCrop(6, 4.5f, 8, 5, 0.3f, 7, 9);
        ByteBuffer image = module.output("image").allocate();
        module.run(Camera.inputs(y, u, v, 20, 16, 2, whole, crop), image);
        Checks.write(folder, "image", image);
        System.out.println(Arrays.toString(crop.toFrame(new float[] {1, 2, 3, 4, 5, 6}, 3)));

        Checks.fails(
                Kind.RUN,
                "plane",
                () -> module.run(Camera.inputs(u, u, v, 20, 16, 2, crop, crop), image));
        Checks.fails(
                Kind.ARGUMENT,
                "'matrix'",
                () -> module.run(Camera.inputs(y, u, v, 20, 16, 2), image));
        Checks.fails(
                Kind.ARGUMENT, "45", () -> Warp.ofFrame(9, 9, 7, 7, 45, false, Warp.Resize.CROP));
        Checks.fails(Kind.ARGUMENT, "-1 pixels", () -> Warp.ofCrop(0, 0, 1, 1, 0, -1, 7));
        Checks.fails(Kind.ARGUMENT, "columns", () -> crop.toFrame(new float[5], 2));
        Checks.fails(Kind.ARGUMENT, "columns", () -> crop.toFrame(new float[4], 0));
    }
}
