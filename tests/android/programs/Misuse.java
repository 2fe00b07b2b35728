import dev.clmlc.*;
import dev.clmlc.ClmlcException.Kind;
import dev.clmlc.Module;

import java.io.File;
import java.nio.*;
import java.util.*;
import java.util.concurrent.*;

/** Misuse FOLDER, which save_case has filled: nothing here may crash or give a wrong answer. */
public final class Misuse {
    static final ExecutorService THREADS = Executors.newCachedThreadPool();
    static File folder, file;

    public static void main(String[] words) throws Exception {
        folder = new File(words[0]);
        file = new File(folder, "m.clmlc");
        try (Workspace workspace = new Workspace(Checks.CACHE);
                Model model = Model.open(file)) {
            wrongCalls(workspace, model);
            afterClose();
            changeWhileWaiting(workspace.load(model));
            for (int round = 0; round < 10; round++) closeWhileRunning(workspace.load(model));
            closeWhileLoading();
        } finally {
            THREADS.shutdownNow();
        }
    }

    static void wrongCalls(Workspace workspace, Model model) throws Exception {
        Checks.fails(
                Kind.ARTIFACT, "\ud83d\ude00: No such", () -> Model.open(new File("\ud83d\ude00")));
        Checks.fails(Kind.ARGUMENT, "U+0000", () -> Model.open(new File(file + "\0x")));
        Checks.fails(Kind.ARGUMENT, "no language model", () -> new Generator(workspace, model));
        Workspace.Options elsewhere = new Workspace.Options().setDevice("abacus");
        Checks.fails(Kind.DEVICE, "abacus", () -> new Workspace(Checks.CACHE, elsewhere));
        Module module = workspace.load(model);
        ByteBuffer x = Checks.read(folder, "in0.bin"), y = module.getOutputs().get(0).allocate();
        int bytes = x.limit();
        Map<Buffer, String> wrong = new IdentityHashMap<>();
        wrong.put(null, "is null");
        wrong.put(ByteBuffer.allocate(bytes), "is not direct");
        wrong.put(FloatBuffer.allocate(bytes / 4), "is not direct");
        wrong.put(ByteBuffer.allocateDirect(bytes), "is BIG_ENDIAN");
        wrong.put(ByteBuffer.allocateDirect(bytes).asFloatBuffer(), "is BIG_ENDIAN");
        wrong.put(x.asIntBuffer(), "IntBuffer");
        wrong.put(x.asShortBuffer(), "ShortBuffer");
        wrong.put(x.asDoubleBuffer(), "DoubleBuffer");
        wrong.put(x.asCharBuffer(), "characters");
        wrong.put(Checks.direct(bytes).position(bytes), "flip()");
        wrong.put(Checks.direct(bytes).position(8), "flip()");
        for (int size : new int[] {0, bytes - 1, bytes + 4}) {
            wrong.put(Checks.direct(size), "has " + bytes + " bytes of float32, not " + size);
        }
        wrong.forEach(
                (given, text) -> Checks.fails(Kind.ARGUMENT, text, () -> module.run(given, y)));
        Checks.fails(Kind.ARGUMENT, "read-only", () -> module.run(x, y.asReadOnlyBuffer()));
        Checks.fails(Kind.ARGUMENT, "not 4", () -> module.run(x, Checks.direct(4)));
        Checks.fails(Kind.ARGUMENT, "no input 'z'", () -> module.run(Map.of("x0", x, "z", x), y));
        Checks.fails(Kind.ARGUMENT, "no output", () -> module.run(Map.of("x0", x), Map.of("z", y)));
        Checks.fails(Kind.ARGUMENT, "not 4", () -> module.profile(Map.of("x0", Checks.direct(4))));
        module.run(x, y);
        Checks.equal(y, Checks.read(folder, "out0.bin"));
        module.close();
    }

    static void afterClose() throws Exception {
        Workspace workspace = new Workspace(Checks.CACHE);
        Model model = Model.open(file);
        Module module = workspace.load(model);
        Entry entry = module.entry("main");
        ByteBuffer x = Checks.read(folder, "in0.bin"), y = module.getOutputs().get(0).allocate();
        model.close();
        isClosed("model", () -> workspace.load(model), () -> model.attachment("a"));
        isClosed("model", () -> model.whyUnsupported(), () -> new Generator(workspace, model));
        workspace.close();
        isClosed("workspace", () -> workspace.load(model), () -> model.peakMemory(workspace));
        module.close();
        isClosed("module", () -> module.run(x, y), () -> entry.run(x, y), module::reset);
        isClosed("module", () -> module.entry("main"), () -> entry.profile(Map.of("x0", x)));
        for (AutoCloseable again : List.of(module, model, workspace)) again.close();
        Checks.equal(Lifetimes.mappings(file), 1L);
    }

    static void isClosed(String noun, Runnable... calls) {
        for (Runnable call : calls) {
            Checks.fails(IllegalStateException.class, "The " + noun + " is closed.", call);
        }
    }

    /** Each thread gets the answer to its own input, until the module is closed under them all. */
    static void closeWhileRunning(Module module) throws Exception {
        CountDownLatch haveRun = new CountDownLatch(4);
        List<Future<?>> threads = new ArrayList<>();
        for (int thread = 0; thread < 4; thread++) {
            Entry entry = thread < 2 ? module : module.entry("main");
            ByteBuffer x = Checks.read(folder, "in" + thread % 2 + ".bin");
            ByteBuffer expected = Checks.read(folder, "out" + thread % 2 + ".bin");
            Runnable runs =
                    () -> {
                        try {
                            for (int count = 1; ; count++) {
                                ByteBuffer y = Checks.direct(expected.limit());
                                entry.run(x, y);
                                Checks.equal(y, expected);
                                if (count == 5) haveRun.countDown();
                            }
                        } finally {
                            haveRun.countDown();
                        }
                    };
            threads.add(THREADS.submit(() -> isClosed("module", runs)));
        }
        haveRun.await();
        module.close();
        for (Future<?> thread : threads) thread.get();
    }

    /** A buffer is checked when its call has its turn. By then, a camera may have freed it. */
    static void changeWhileWaiting(Module module) throws Exception {
        ByteBuffer x = Checks.read(folder, "in0.bin"), y = module.getOutputs().get(0).allocate();
        ByteBuffer changed = x.duplicate().order(x.order());
        FutureTask<?> late =
                new FutureTask<>(
                        () ->
                                Checks.fails(
                                        ClmlcException.class,
                                        "not 4",
                                        () -> module.run(changed, y)));
        Thread waiter = new Thread(late);
        Map<String, Buffer> stalling =
                new HashMap<>(Map.of("x0", x)) {
                    @Override
                    public Buffer get(Object name) {
                        waiter.start();
                        while (waiter.isAlive() && waiter.getState() != Thread.State.BLOCKED)
                            Thread.yield();
                        changed.limit(4);
                        return x;
                    }
                };
        module.run(stalling, y);
        late.get();
        module.close();
    }

    static void closeWhileLoading() throws Exception {
        Workspace workspace = new Workspace(Checks.CACHE);
        Model model = Model.open(file);
        CountDownLatch hasLoaded = new CountDownLatch(1);
        Runnable loads =
                () -> {
                    for (; ; hasLoaded.countDown()) workspace.load(model).close();
                };
        Future<?> thread =
                THREADS.submit(() -> Checks.fails(IllegalStateException.class, "closed", loads));
        hasLoaded.await(1, TimeUnit.MINUTES);
        model.close();
        workspace.close();
        thread.get();
    }
}
