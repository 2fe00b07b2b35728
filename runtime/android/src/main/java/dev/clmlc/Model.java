package dev.clmlc;

import java.io.Closeable;
import java.io.File;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;

/** A mapped and validated .clmlc file. It needs no device. Opening reads all of it once. */
public final class Model implements Closeable {
    /** What needs a workspace too. */
    enum Action {
        LOAD,
        CHECK_FIT,
        MEASURE
    }

    final Handle handle;
    private final List<Signature> entries;
    private final List<Tensor> state;

    private Model(long pointer) {
        List<Signature> found = new ArrayList<>();
        for (byte[] name; (name = Native.entryName(pointer, found.size())) != null; ) {
            List<Tensor> inputs = tensors(pointer, found.size(), Native.INPUTS);
            List<Tensor> outputs = tensors(pointer, found.size(), Native.OUTPUTS);
            found.add(new Signature(Native.text(name), inputs, outputs));
        }
        entries = Collections.unmodifiableList(found);
        state = tensors(pointer, 0, Native.STATE);
        handle = new Handle("model", Native.MODEL, pointer);
    }

    private static List<Tensor> tensors(long pointer, int entry, int list) {
        List<Tensor> found = new ArrayList<>();
        for (Tensor next; (next = Native.tensor(pointer, entry, list, found.size())) != null; ) {
            found.add(next);
        }
        return Collections.unmodifiableList(found);
    }

    public static Model open(File file) {
        Handle.prepare();
        return new Model(Native.openFile(Native.terminated(file.getPath())));
    }

    /**
     * Maps a part of an open file, such as an uncompressed asset. You may close the descriptor at
     * once.
     *
     * @param length -1, which is Android's UNKNOWN_LENGTH, for the rest of the file
     */
    public static Model open(int descriptor, long offset, long length) {
        if (offset < 0 || length < -1) {
            throw ClmlcException.argument(
                    "The offset and the length of a model cannot be negative.");
        }
        Handle.prepare();
        return new Model(Native.openDescriptor(descriptor, offset, length));
    }

    /** Its functions or shapes. A plain model has one, "main". */
    public List<Signature> getEntries() {
        return entries;
    }

    /** What stays on the device from run to run. */
    public List<Tensor> getState() {
        return state;
    }

    /** Bytes that were saved with the model. */
    public byte[] attachment(String name) {
        long pointer = handle.enter();
        try {
            return Native.attachment(pointer, Native.terminated(name));
        } finally {
            handle.leave();
        }
    }

    /** A language model's tokenizer.json, from which a tokenizer library makes its tokenizer. */
    public byte[] getTokenizerFile() {
        return required(
                "tokenizer.json",
                "The model has no tokenizer, so it takes no text. Compile a language model that"
                        + " has one, or give ids to a Generator.");
    }

    /** What a language model's chat template writes around messages. */
    public TurnMarkers getTurnMarkers() {
        required(
                "chat_template.jinja",
                "The model has no chat template, so it cannot chat. Take an instruction-tuned"
                        + " language model.");
        String tooOld =
                "The model was compiled without turn markers. Compile it again from its folder,"
                        + " hub name or GGUF file.";
        Fields fields = new Fields(required("turn_markers", tooOld));
        return new TurnMarkers(fields, fields);
    }

    private byte[] required(String name, String ifAbsent) {
        try {
            return attachment(name);
        } catch (ClmlcException error) {
            if (error.getKind() != ClmlcException.Kind.ARGUMENT) throw error;
            throw new ClmlcException(ClmlcException.Kind.ARTIFACT, ifAbsent);
        }
    }

    /**
     * Why this phone cannot run the model, or null if it can: it has no OpenCL, or the model
     * exceeds its limits. This builds no kernel, so a driver may still refuse the load.
     */
    public String whyUnsupported() {
        try (Workspace workspace = new Workspace()) {
            return whyUnsupported(workspace);
        } catch (ClmlcException error) {
            return error.getMessage();
        }
    }

    /** The same for a device that is already open. */
    public String whyUnsupported(Workspace workspace) {
        try {
            on(workspace, Action.CHECK_FIT);
            return null;
        } catch (ClmlcException error) {
            return error.getMessage();
        }
    }

    /** The bytes of tensors that a module will hold there. */
    public long peakMemory(Workspace workspace) {
        return on(workspace, Action.MEASURE);
    }

    long on(Workspace workspace, Action action) {
        long device = workspace.handle.enter();
        try {
            long model = handle.enter();
            try {
                if (action == Action.LOAD) return Native.load(device, model);
                if (action == Action.MEASURE) return Native.peakMemory(model, device);
                Native.checkFit(model, device);
                return 0;
            } finally {
                handle.leave();
            }
        } finally {
            workspace.handle.leave();
        }
    }

    @Override
    public void close() {
        handle.close();
    }
}
