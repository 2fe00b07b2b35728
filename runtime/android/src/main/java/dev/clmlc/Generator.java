package dev.clmlc;

import java.io.Closeable;
import java.util.Arrays;
import java.util.Random;

/**
 * A language model on a device, which continues token ids. {@link Chat} adds text.
 *
 * <p>Its generations may be interleaved, also by threads. They share one cache, so that is slow.
 */
public final class Generator implements Closeable {
    private final Handle handle;
    private final int context;
    private final Object turn = new Object();

    /** The generation that the C generator is continuing. */
    private volatile Tokens current;

    /** Loads the model, as {@link Workspace#load} does. */
    public Generator(Workspace workspace, Model model) {
        long source = model.handle.enter();
        try (Module module = workspace.load(model)) {
            long loaded = module.handle.enter();
            try {
                long pointer = Native.createGenerator(source, loaded);
                context = Native.context(pointer);
                handle = new Handle("generator", Native.GENERATOR, pointer);
            } finally {
                module.handle.leave();
            }
        } finally {
            model.handle.leave();
        }
    }

    /** The most tokens that the model can continue. */
    public int getContext() {
        return context;
    }

    /**
     * The tokens that follow, without the stop token. Give the whole conversation each time: what
     * the cache already holds of it is not run again. The work starts when you iterate.
     */
    public Generation<Integer> generate(int[] prompt, Sampling sampling) {
        Tokens tokens = new Tokens(prompt, sampling);
        synchronized (turn) {
            long pointer = handle.enter();
            try {
                tokens.takeOver(pointer);
            } finally {
                handle.leave();
            }
        }
        return tokens;
    }

    /** It also cancels what is under way. */
    @Override
    public void close() {
        long pointer = handle.enterIfOpen();
        if (pointer == 0) return;
        // First, so that the answer cannot find the generator closed and itself not cancelled.
        Tokens last = current;
        if (last != null) last.isCancelled = true;
        handle.close();
        Native.cancel(pointer);
        handle.leave();
    }

    private final class Tokens extends Generation<Integer> {
        private final float temperature, topP;
        private final int topK, seed;
        private int[] sequence;
        private int length, allowance;
        private volatile boolean isCancelled;
        private volatile Ending ending;

        Tokens(int[] prompt, Sampling sampling) {
            sequence = prompt.clone();
            length = sequence.length;
            temperature = sampling.getTemperature();
            topK = sampling.getTopK();
            topP = sampling.getTopP();
            allowance = sampling.getMaxTokens();
            Integer given = sampling.getSeed();
            seed = given != null ? given : new Random().nextInt();
        }

        void takeOver(long pointer) {
            Native.prompt(pointer, Arrays.copyOf(sequence, length), temperature, topK, topP, seed);
            current = this;
        }

        @Override
        Integer advance() {
            if (ending != null) return null;
            if (allowance == 0) return end(Ending.MAX_TOKENS);
            int token;
            try {
                token = nextToken();
            } catch (RuntimeException error) {
                boolean isFull =
                        error instanceof ClmlcException
                                && ((ClmlcException) error).getKind()
                                        == ClmlcException.Kind.CONTEXT;
                end(isFull ? Ending.CONTEXT : Ending.ERROR);
                throw error;
            }
            if (token == Native.CANCELLED) return end(Ending.CANCELLED);
            if (token == Native.STOPPED) return end(Ending.STOP);
            if (length == sequence.length) sequence = Arrays.copyOf(sequence, 2 * length);
            sequence[length++] = token;
            allowance--;
            return token;
        }

        private Integer end(Ending reason) {
            ending = reason;
            return null;
        }

        /** A prompt clears C's flag, and a late cancel may set it for another, so ours decides. */
        private int nextToken() {
            while (!isCancelled) {
                synchronized (turn) {
                    long pointer = handle.enterIfOpen();
                    if (pointer == 0 && isCancelled) break;
                    if (pointer == 0) throw handle.closed();
                    try {
                        if (current != this) takeOver(pointer);
                        int token = isCancelled ? Native.CANCELLED : Native.next(pointer);
                        if (token != Native.CANCELLED) return token;
                        current = null;
                    } finally {
                        handle.leave();
                    }
                }
            }
            return Native.CANCELLED;
        }

        @Override
        public void cancel() {
            isCancelled = true;
            long pointer = current == this ? handle.enterIfOpen() : 0;
            if (pointer == 0) return;
            Native.cancel(pointer);
            handle.leave();
        }

        @Override
        public Ending getEnding() {
            return ending;
        }
    }
}
