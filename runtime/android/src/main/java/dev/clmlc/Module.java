package dev.clmlc;

import java.io.Closeable;
import java.nio.Buffer;
import java.util.List;

/**
 * A model on a device. It holds every entry, and acts as the first.
 *
 * <p>It has one copy of the state, so threads that take turns at it continue one stream. A run that
 * fails loses the state that its entry writes, until that is set or reset.
 */
public final class Module extends Entry implements Closeable {
    private final List<Signature> entries;
    private final List<Tensor> state;
    private final String warning;

    Module(Handle handle, long pointer, Model model) {
        super(handle, new Object(), pointer, model.getEntries().get(0));
        entries = model.getEntries();
        state = model.getState();
        warning = Native.text(Native.warning(pointer));
    }

    /** It shares the module's weights and state, and serves until the module is closed. */
    public Entry entry(String name) {
        long module = handle.enter();
        try {
            long pointer = Native.entry(module, Native.terminated(name));
            for (Signature signature : entries) {
                if (signature.getName().equals(name)) {
                    return new Entry(handle, turn, pointer, signature);
                }
            }
            throw ClmlcException.argument("There is no entry '" + name + "'.");
        } finally {
            handle.leave();
        }
    }

    /** Why the module does not run as it was compiled, or null. */
    public String getWarning() {
        return warning;
    }

    public Tensor state(String name) {
        return state.get(Tensor.find("state", name, state));
    }

    /** Copies a state from the device. */
    public void getState(String name, Buffer into) {
        transferState(name, into, false);
    }

    public void setState(String name, Buffer value) {
        transferState(name, value, true);
    }

    /** Returns all state to its initial values. */
    public void reset() {
        synchronized (turn) {
            long module = handle.enter();
            try {
                Native.reset(module);
            } finally {
                handle.leave();
            }
        }
    }

    private void transferState(String name, Buffer buffer, boolean sets) {
        int index = Tensor.find("state", name, state);
        synchronized (turn) {
            Spans span = new Spans(1);
            span.add(index, state.get(index), buffer, !sets);
            long module = handle.enter();
            try {
                Native.transferState(module, span.buffers, span.places, sets);
            } finally {
                handle.leave();
            }
        }
    }

    @Override
    public void close() {
        handle.close();
    }
}
