package dev.clmlc;

/** A failure, whose message gives the cause and the remedy. */
public final class ClmlcException extends RuntimeException {
    private static final long serialVersionUID = 1L;

    /** In the order of clmlc_status. */
    public enum Kind {
        /** The call is wrong: a name, a buffer or its size. */
        ARGUMENT,
        /** The file is unreadable, damaged or too new. */
        ARTIFACT,
        /** There is no usable device, or it refused the work. */
        DEVICE,
        /** The host is out of memory. */
        MEMORY,
        /** A node met an index out of range, say, or overflowed a half. */
        RUN,
        /** A failed run has lost a state. Set it or reset it. */
        STATE,
        /** The tokens do not fit a language model's context. */
        CONTEXT
    }

    private final Kind kind;

    ClmlcException(Kind kind, String message) {
        super(message);
        this.kind = kind;
    }

    /** For jni.c. */
    ClmlcException(int status, byte[] message) {
        this(Kind.values()[status - 1], Native.text(message));
    }

    public Kind getKind() {
        return kind;
    }

    static ClmlcException argument(String message) {
        return new ClmlcException(Kind.ARGUMENT, message);
    }
}
