package dev.clmlc;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** Gives text as soon as no later token can change it. The pieces join to the whole decoding. */
final class TextStream {
    private final Tokenizer tokenizer;
    private final int[] byteTokens;

    /** Those of the last piece, which keep the next one's leading space, and those that wait. */
    private final List<Integer> tokens = new ArrayList<>();

    private int given;

    /** The byte tokens are in order. */
    TextStream(Tokenizer tokenizer, int[] byteTokens) {
        this.tokenizer = tokenizer;
        this.byteTokens = byteTokens;
    }

    /** The next piece, which may be empty. */
    String push(int token) {
        // Twice, since a decoder may drop the space that starts a text.
        if (tokenizer.decode(new int[] {token, token}).isEmpty()) return "";
        tokens.add(token);
        // One bad byte token spoils the whole run of them, even the characters before it.
        boolean mayChange =
                Arrays.binarySearch(byteTokens, token) >= 0 || decode(tokens).endsWith("\ufffd");
        return mayChange ? "" : flush();
    }

    String flush() {
        String before = decode(tokens.subList(0, given)), text = decode(tokens);
        tokens.subList(0, given).clear();
        given = tokens.size();
        return text.substring(Math.min(before.length(), text.length()));
    }

    private String decode(List<Integer> ids) {
        return ids.isEmpty() ? "" : tokenizer.decode(PromptEncoder.array(ids));
    }
}
