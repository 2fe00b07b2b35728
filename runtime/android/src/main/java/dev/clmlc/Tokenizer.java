package dev.clmlc;

/** Turns text into a language model's ids and back, by the model's own tokenizer file. */
public interface Tokenizer {
    /** Adds nothing around the text. A control token that the text spells becomes that token. */
    int[] encode(String text);

    /** Leaves out special tokens. */
    String decode(int[] ids);
}
