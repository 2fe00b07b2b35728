package dev.clmlc;

import java.util.Iterator;
import java.util.NoSuchElementException;

/**
 * One answer, which is computed as you iterate, and only once. Iterate off the UI thread.
 *
 * <p>If the context fills up, it throws a ClmlcException of the kind CONTEXT after the last piece
 * that fits.
 */
public abstract class Generation<T> implements Iterable<T> {
    public enum Ending {
        STOP,
        MAX_TOKENS,
        CANCELLED,
        CONTEXT,
        ERROR
    }

    private final Object turn = new Object();
    private T ready;

    Generation() {}

    /** The next piece, or null at the end and ever after. Calls come one at a time. */
    abstract T advance();

    /**
     * From any thread. The iteration ends after the token, or the chunk of the prompt, under way.
     */
    public abstract void cancel();

    /** Why it ended; null until then. */
    public abstract Ending getEnding();

    @Override
    public final Iterator<T> iterator() {
        return new Iterator<T>() {
            @Override
            public boolean hasNext() {
                synchronized (turn) {
                    if (ready == null) ready = advance();
                    return ready != null;
                }
            }

            @Override
            public T next() {
                synchronized (turn) {
                    if (!hasNext()) throw new NoSuchElementException("The answer has ended.");
                    T piece = ready;
                    ready = null;
                    return piece;
                }
            }

            @Override
            public void remove() {
                throw new UnsupportedOperationException();
            }
        };
    }
}
