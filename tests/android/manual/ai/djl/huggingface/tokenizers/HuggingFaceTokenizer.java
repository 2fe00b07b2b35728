package ai.djl.huggingface.tokenizers;

import java.io.IOException;
import java.io.InputStream;
import java.util.Arrays;
import java.util.Map;
import java.util.function.Function;

/** Stands in for DJL's, with its defaults: it adds special tokens, and cuts a text at 512. */
public final class HuggingFaceTokenizer implements AutoCloseable {
    /** A named package cannot name the tests' PipedTokenizer. */
    public interface Engine extends AutoCloseable {
        int[] encode(String text, boolean addsSpecialTokens);

        String decode(int[] ids, boolean skipsSpecialTokens);

        @Override
        void close();
    }

    public record Encoding(long[] getIds) {}

    public static Function<byte[], Engine> engines;

    private final Engine engine;
    private final Map<String, String> options;

    private HuggingFaceTokenizer(Engine engine, Map<String, String> options) {
        this.engine = engine;
        this.options = options;
    }

    public static HuggingFaceTokenizer newInstance(InputStream file, Map<String, String> options)
            throws IOException {
        return new HuggingFaceTokenizer(engines.apply(file.readAllBytes()), options);
    }

    public Encoding encode(String text) {
        int[] ids = engine.encode(text, !"false".equals(options.get("addSpecialTokens")));
        int most = "false".equals(options.get("truncation")) ? ids.length : 512;
        return new Encoding(Arrays.stream(ids).asLongStream().limit(most).toArray());
    }

    public String decode(long[] ids, boolean skipSpecialTokens) {
        return engine.decode(
                Arrays.stream(ids).mapToInt(id -> (int) id).toArray(), skipSpecialTokens);
    }

    @Override
    public void close() {
        engine.close();
    }
}
