import dev.clmlc.ClmlcException;

import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.util.Objects;

/** What the test programs share. */
final class Checks {
    static final File CACHE = new File(System.getProperty("cache"));

    static void equal(Object found, Object expected) {
        if (!Objects.deepEquals(found, expected)) {
            throw new AssertionError(java.util.Arrays.deepToString(new Object[] {found, expected}));
        }
    }

    static <T extends RuntimeException> T fails(Class<T> type, String text, Runnable call) {
        try {
            call.run();
        } catch (RuntimeException error) {
            if (type.isInstance(error) && String.valueOf(error.getMessage()).contains(text)) {
                return type.cast(error);
            }
            throw new AssertionError("Expected " + type + " with: " + text, error);
        }
        throw new AssertionError("Nothing was thrown. Expected: " + text);
    }

    static void fails(ClmlcException.Kind kind, String text, Runnable call) {
        equal(fails(ClmlcException.class, text, call).getKind(), kind);
    }

    /** The descriptor under which this process has the file open. */
    static int descriptorOf(File file) throws IOException {
        for (File link : new File("/proc/self/fd").listFiles()) {
            if (link.getCanonicalFile().equals(file.getCanonicalFile())) {
                return Integer.parseInt(link.getName());
            }
        }
        return -1;
    }

    static ByteBuffer direct(int bytes) {
        return ByteBuffer.allocateDirect(bytes).order(ByteOrder.nativeOrder());
    }

    static ByteBuffer read(File folder, String name) throws IOException {
        byte[] bytes = Files.readAllBytes(new File(folder, name).toPath());
        return direct(bytes.length).put(bytes).rewind();
    }

    static void write(File folder, String name, ByteBuffer buffer) throws IOException {
        byte[] bytes = new byte[buffer.remaining()];
        buffer.duplicate().get(bytes);
        Files.write(new File(folder, name).toPath(), bytes);
    }
}
