package dev.clmlc;

/**
 * Turns text into a language model's ids and back, by {@link Model#getTokenizerFile}. A chat makes
 * one call at a time.
 */
public interface Tokenizer {
    /**
     * Adds nothing around the text, and cuts nothing off. A control token that the text spells
     * becomes that token.
     */
    int[] encode(String text);

    /** Leaves out special tokens, and ids that it does not know. */
    String decode(int[] ids);
}
