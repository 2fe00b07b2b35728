package android.media;

import java.nio.ByteBuffer;

/** Stands in for Android's. */
public record Image(int getHeight, int getWidth, Plane[] getPlanes) {
    public record Plane(ByteBuffer getBuffer, int getRowStride, int getPixelStride) {}
}
