package dev.clmlc;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.DoubleBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;
import java.nio.ShortBuffer;

/**
 * The buffers of one call, checked for all that C cannot see. C checks their sizes. Make it only
 * once the call has its turn, since a buffer may be freed while the call waits.
 */
final class Spans {
    final Buffer[] buffers;
    final long[] places;
    private int count;

    Spans(int size) {
        buffers = new Buffer[size];
        places = new long[3 * size];
    }

    void add(int index, Tensor tensor, Buffer buffer, boolean isWritten) {
        if (buffer == null) throw wrong(tensor, "is null.");
        if (!buffer.isDirect()) {
            throw wrong(tensor, "is not direct. Get one from Tensor.allocate().");
        }
        if (isWritten && buffer.isReadOnly()) throw wrong(tensor, "is read-only.");
        // Read once, so that another thread cannot move them past what was checked.
        int position = buffer.position(), length = buffer.limit() - position;
        int itemBytes = inspect(tensor, buffer, length > 0);
        // One that was just filled shows its unwritten rest, which an input that varies would take.
        boolean mayBeUnflipped =
                (tensor.isVarying() && !isWritten)
                        || length <= 0
                        || (long) (position + length) * itemBytes == tensor.getBytes();
        if (position > 0 && mayBeUnflipped) {
            throw wrong(
                    tensor,
                    "is at position "
                            + position
                            + ". Call flip() after filling it, or slice() if"
                            + " its data starts there.");
        }
        buffers[count] = buffer;
        places[3 * count] = index;
        places[3 * count + 1] = (long) position * itemBytes;
        places[3 * count + 2] = (long) length * itemBytes;
        count++;
    }

    /**
     * Gives the bytes of the buffer's items. It reads one, which throws if the memory is gone, as a
     * closed camera image's is.
     */
    private static int inspect(Tensor tensor, Buffer buffer, boolean reads) {
        if (buffer instanceof ByteBuffer) {
            if (reads) ((ByteBuffer) buffer).get(0);
            String dtype = tensor.getDtype();
            boolean hasOrder = !dtype.endsWith("int8") && !dtype.equals("bool");
            if (hasOrder) checkOrder(tensor, ((ByteBuffer) buffer).order());
            return 1;
        }
        if (buffer instanceof FloatBuffer) {
            if (reads) ((FloatBuffer) buffer).get(0);
            return typed(tensor, ((FloatBuffer) buffer).order(), "FloatBuffer", "float32", 4);
        }
        if (buffer instanceof IntBuffer) {
            if (reads) ((IntBuffer) buffer).get(0);
            return typed(tensor, ((IntBuffer) buffer).order(), "IntBuffer", "int32", 4);
        }
        if (buffer instanceof LongBuffer) {
            if (reads) ((LongBuffer) buffer).get(0);
            return typed(tensor, ((LongBuffer) buffer).order(), "LongBuffer", "int64", 8);
        }
        if (buffer instanceof DoubleBuffer) {
            if (reads) ((DoubleBuffer) buffer).get(0);
            return typed(tensor, ((DoubleBuffer) buffer).order(), "DoubleBuffer", "float64", 8);
        }
        if (buffer instanceof ShortBuffer) {
            if (reads) ((ShortBuffer) buffer).get(0);
            // Java holds the bits of a half in a short.
            return typed(tensor, ((ShortBuffer) buffer).order(), "ShortBuffer", "16", 2);
        }
        throw wrong(tensor, "holds characters. Give a buffer of numbers.");
    }

    private static int typed(
            Tensor tensor, ByteOrder order, String kind, String suffix, int bytes) {
        if (!tensor.getDtype().endsWith(suffix)) {
            throw wrong(
                    tensor, "has another type: " + kind + ". Give a ByteBuffer, or its own type.");
        }
        checkOrder(tensor, order);
        return bytes;
    }

    private static void checkOrder(Tensor tensor, ByteOrder order) {
        if (order != ByteOrder.nativeOrder()) {
            throw wrong(
                    tensor, "is " + order + ". Call order(ByteOrder.nativeOrder()) on it first.");
        }
    }

    private static ClmlcException wrong(Tensor tensor, String fault) {
        return ClmlcException.argument("The buffer for " + tensor + " " + fault);
    }
}
