package dev.clmlc;

import java.io.Closeable;
import java.io.File;

/** The device, its queue and its built kernels. Make one, and load every model on it. */
public final class Workspace implements Closeable {
    /** One of Qualcomm's hints, in the order of clmlc_hint. Other drivers ignore them. */
    public enum Hint {
        DEFAULT,
        HIGH,
        NORMAL,
        LOW
    }

    public static final class Options {
        private Hint priority = Hint.DEFAULT, performance = Hint.DEFAULT;
        private String device;

        public Hint getPriority() {
            return priority;
        }

        /** LOW lets the screen be drawn first. */
        public Options setPriority(Hint priority) {
            this.priority = priority;
            return this;
        }

        public Hint getPerformance() {
            return performance;
        }

        /** Trades power for the GPU's clock. */
        public Options setPerformance(Hint performance) {
            this.performance = performance;
            return this;
        }

        public String getDevice() {
            return device;
        }

        /** "adreno", "gpu", "cpu", an index or part of a name. By default, the best there is. */
        public Options setDevice(String device) {
            this.device = device;
            return this;
        }
    }

    final Handle handle;
    private final Device device;

    public Workspace(File cacheFolder) {
        this(cacheFolder, new Options());
    }

    /**
     * @param cacheFolder keeps built kernels for later loads: an app's {@code codeCacheDir}
     * @throws ClmlcException of the kind DEVICE if there is no OpenCL
     */
    public Workspace(File cacheFolder, Options options) {
        this(Native.terminated(cacheFolder.getAbsolutePath()), options);
    }

    /** For questions alone. It builds nothing, and so needs no cache. */
    Workspace() {
        this(Native.terminated(""), new Options());
    }

    private Workspace(byte[] cache, Options options) {
        Handle.prepare();
        long pointer =
                Native.createWorkspace(
                        Native.terminated(options.device),
                        cache,
                        options.performance.ordinal(),
                        options.priority.ordinal());
        device = Native.device(pointer);
        handle = new Handle("workspace", Native.WORKSPACE, pointer);
    }

    public Device getDevice() {
        return device;
    }

    /**
     * Puts a model on the device. The first load builds its kernels, which takes seconds, so keep
     * it off the UI thread. The module needs neither the model nor this workspace to stay open.
     */
    public Module load(Model model) {
        Handle.prepare();
        long pointer = model.on(this, Model.Action.LOAD);
        return new Module(new Handle("module", Native.MODULE, pointer), pointer, model);
    }

    @Override
    public void close() {
        handle.close();
    }
}
