package dev.clmlc;

import java.util.Locale;

/** The device time of one kernel or library call. */
public final class StepTime {
    private final String name, backend;
    private final double milliseconds;

    /** For jni.c. */
    StepTime(byte[] name, byte[] backend, double milliseconds) {
        this.name = Native.text(name);
        this.backend = Native.text(backend);
        this.milliseconds = milliseconds;
    }

    public String getName() {
        return name;
    }

    /** "opencl", "clml" or another backend. */
    public String getBackend() {
        return backend;
    }

    public double getMilliseconds() {
        return milliseconds;
    }

    @Override
    public String toString() {
        return String.format(Locale.ROOT, "%s (%s): %.3f ms", name, backend, milliseconds);
    }
}
