package android.content;

import java.io.Closeable;
import java.io.File;
import java.io.FileDescriptor;
import java.io.FileInputStream;
import java.io.IOException;
import java.lang.reflect.Field;

/** Stands in for Android's. The assets are the files of a folder. */
public record Context(File getCodeCacheDir, Assets getAssets) {
    public record Assets(File folder) {
        public Asset openFd(String name) throws IOException {
            return new Asset(new FileInputStream(new File(folder, name)));
        }
    }

    public record Parcel(int getFd) {}

    public record Asset(FileInputStream stream) implements Closeable {
        public Parcel getParcelFileDescriptor() throws Exception {
            Field number = FileDescriptor.class.getDeclaredField("fd");
            number.setAccessible(true);
            return new Parcel(number.getInt(stream.getFD()));
        }

        public long getStartOffset() {
            return 0;
        }

        public long getLength() throws IOException {
            return stream.getChannel().size();
        }

        @Override
        public void close() throws IOException {
            stream.close();
        }
    }
}
