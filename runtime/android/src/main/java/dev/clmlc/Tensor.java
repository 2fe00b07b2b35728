package dev.clmlc;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.List;

/** An input, an output or a state: a dense array in the model's own axis order. */
public final class Tensor {
    private final String name, dtype;
    private final int[] shape;
    private final long bytes;
    private final boolean varies;

    /** For jni.c. */
    Tensor(byte[] name, byte[] dtype, int[] shape, long bytes, boolean varies) {
        this.name = Native.text(name);
        this.dtype = Native.text(dtype);
        this.shape = shape;
        this.bytes = bytes;
        this.varies = varies;
    }

    public String getName() {
        return name;
    }

    /** NumPy's name, such as "float32". */
    public String getDtype() {
        return dtype;
    }

    public int[] getShape() {
        return shape.clone();
    }

    public long getBytes() {
        return bytes;
    }

    /**
     * The data sets this output's shape, or a run may give only the first rows of this input. The
     * shape and the bytes are then the most that it takes.
     */
    public boolean isVarying() {
        return varies;
    }

    /** A buffer of zeros that suits it. Keep it for later runs. */
    public ByteBuffer allocate() {
        if (bytes > Integer.MAX_VALUE) {
            throw new ClmlcException(
                    ClmlcException.Kind.MEMORY, this + " is larger than a ByteBuffer can be.");
        }
        return ByteBuffer.allocateDirect((int) bytes).order(ByteOrder.nativeOrder());
    }

    @Override
    public String toString() {
        return "'" + name + "' " + dtype + Arrays.toString(shape);
    }

    static int find(String noun, String name, List<Tensor> tensors) {
        for (int i = 0; i < tensors.size(); i++) {
            if (tensors.get(i).name.equals(name)) return i;
        }
        String known = tensors.isEmpty() ? "none" : tensors.toString();
        throw ClmlcException.argument(
                "There is no " + noun + " '" + name + "'. The model has " + known + ".");
    }
}
