package dev.clmlc;

import java.nio.Buffer;
import java.nio.charset.StandardCharsets;

/** The functions of jni.c. Text crosses as UTF-8 bytes, since JNI's own strings are not that. */
final class Native {
    /** What {@link #release} frees. */
    static final int WORKSPACE = 0, MODEL = 1, MODULE = 2, GENERATOR = 3;

    /** What {@link #tensor} lists. */
    static final int INPUTS = 0, OUTPUTS = 1, STATE = 2;

    /** What {@link #next} gives in the place of a token. */
    static final int STOPPED = -1, CANCELLED = -2;

    private static boolean isLoaded;

    private Native() {}

    /** Not a static initialiser, whose failure would be an Error that apps do not catch. */
    static synchronized void loadLibrary() {
        try {
            if (!isLoaded) System.loadLibrary("clmlc_jni");
            isLoaded = true;
        } catch (UnsatisfiedLinkError error) {
            throw new ClmlcException(
                    ClmlcException.Kind.DEVICE,
                    "Cannot load libclmlc_jni.so. Check that the app has it for this processor: "
                            + error.getMessage());
        }
    }

    /** As C takes it. Null stays null. */
    static byte[] terminated(String text) {
        if (text == null) return null;
        if (text.indexOf('\0') >= 0) {
            throw ClmlcException.argument("A name or a path cannot hold the character U+0000.");
        }
        return (text + '\0').getBytes(StandardCharsets.UTF_8);
    }

    static String text(byte[] bytes) {
        return bytes == null ? null : new String(bytes, StandardCharsets.UTF_8);
    }

    static native void release(int kind, long pointer);

    static native long createWorkspace(byte[] device, byte[] cache, int performance, int priority);

    static native Device device(long workspace);

    static native long openFile(byte[] path);

    static native long openDescriptor(int descriptor, long offset, long length);

    /** Null past the last one. */
    static native byte[] entryName(long model, int index);

    /** Null past the last one. */
    static native Tensor tensor(long model, int entry, int list, int index);

    static native byte[] attachment(long model, byte[] name);

    static native long peakMemory(long model, long workspace);

    static native void checkFit(long model, long workspace);

    static native long load(long workspace, long model);

    static native long entry(long module, byte[] name);

    static native byte[] warning(long module);

    /** For each buffer, {@code places} has its tensor's index, its first byte and its bytes. */
    static native void run(long entry, Buffer[] buffers, long[] places, int inputCount);

    static native StepTime[] profile(long entry, Buffer[] inputs, long[] places);

    static native void outputShape(long entry, int index, int[] shape);

    static native void transferState(long module, Buffer[] buffer, long[] place, boolean sets);

    static native void reset(long module);

    static native long createGenerator(long model, long module);

    static native int context(long generator);

    static native void prompt(
            long generator, int[] tokens, float temperature, int topK, float topP, int seed);

    static native int next(long generator);

    static native void cancel(long generator);

    static native float[] frameMatrix(
            int frameHeight,
            int frameWidth,
            int height,
            int width,
            int rotation,
            boolean mirror,
            int resize);

    static native float[] cropMatrix(
            float x,
            float y,
            float cropWidth,
            float cropHeight,
            float angle,
            int height,
            int width);

    static native void toFrame(float[] points, int columns, float[] matrix);
}
