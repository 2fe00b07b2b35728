package dev.clmlc;

/**
 * The matrix of a pipeline with warp=True, from a frame's pixels to the model's. A point is x, then
 * y, and the centres of pixels lie on whole numbers. A height and a width are those of the model's
 * image.
 */
public final class Warp {
    /** In the order of clmlc_resize. */
    public enum Resize {
        STRETCH,
        LETTERBOX,
        /** Fills the result with the frame's centre. */
        CROP
    }

    private final float[] matrix;

    private Warp(float[] matrix) {
        this.matrix = matrix;
    }

    /** Turns the whole frame clockwise by Android's rotationDegrees, mirrors it, and resizes it. */
    public static Warp ofFrame(
            int frameHeight,
            int frameWidth,
            int height,
            int width,
            int rotation,
            boolean mirror,
            Resize resize) {
        checkSides(frameHeight, frameWidth, height, width);
        Native.loadLibrary();
        return new Warp(
                Native.frameMatrix(
                        frameHeight,
                        frameWidth,
                        height,
                        width,
                        rotation,
                        mirror,
                        resize.ordinal()));
    }

    /**
     * Cuts out a rectangle around a point of the frame. A negative cropWidth mirrors it.
     *
     * @param angle atan2(dy, dx) of the line in the frame that becomes level
     */
    public static Warp ofCrop(
            float x,
            float y,
            float cropWidth,
            float cropHeight,
            float angle,
            int height,
            int width) {
        checkSides(height, width);
        Native.loadLibrary();
        return new Warp(Native.cropMatrix(x, y, cropWidth, cropHeight, angle, height, width));
    }

    /** Two rows of three, as OpenCV's warpAffine takes them. */
    public float[] getMatrix() {
        return matrix.clone();
    }

    /**
     * Gives points of the model's image in the frame's pixels. A third column is a depth, which is
     * scaled as a length along x is. Further ones stay as they are.
     */
    public float[] toFrame(float[] points, int columns) {
        if (columns < 2 || points.length % columns != 0) {
            throw ClmlcException.argument(
                    points.length
                            + " numbers are not points of "
                            + columns
                            + " columns. A point "
                            + "has x and y, at least.");
        }
        float[] mapped = points.clone();
        Native.toFrame(mapped, columns, matrix);
        return mapped;
    }

    private static void checkSides(int... sides) {
        for (int side : sides) {
            if (side < 1) throw ClmlcException.argument("A side cannot be " + side + " pixels.");
        }
    }
}
