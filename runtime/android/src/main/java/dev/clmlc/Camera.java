package dev.clmlc;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.HashMap;
import java.util.Map;

/** Makes the inputs of a model that was compiled for frames in the format yuv_420_888. */
public final class Camera {
    private Camera() {}

    /**
     * The planes are not copied, so keep their image open until the run has returned. You may add
     * the model's other inputs to the map.
     *
     * @param warps one for each image of the batch if the pipeline has warp=True, and else none
     */
    public static Map<String, Buffer> inputs(
            ByteBuffer y,
            ByteBuffer u,
            ByteBuffer v,
            int yRowStride,
            int uvRowStride,
            int uvPixelStride,
            Warp... warps) {
        ByteBuffer numbers =
                ByteBuffer.allocateDirect(4 * (3 + 6 * warps.length))
                        .order(ByteOrder.nativeOrder());
        Map<String, Buffer> inputs = new HashMap<>();
        inputs.put("y", y);
        inputs.put("u", u);
        inputs.put("v", v);
        // On older Androids, only Buffer has this method.
        inputs.put("strides", ((Buffer) numbers.asIntBuffer()).limit(3));
        numbers.putInt(yRowStride).putInt(uvRowStride).putInt(uvPixelStride);
        if (warps.length > 0) inputs.put("matrix", numbers.asFloatBuffer());
        for (Warp warp : warps) {
            for (float value : warp.getMatrix()) numbers.putFloat(value);
        }
        return inputs;
    }
}
