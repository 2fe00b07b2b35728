package dev.clmlc;

import java.lang.ref.PhantomReference;
import java.lang.ref.Reference;
import java.lang.ref.ReferenceQueue;
import java.util.Collections;
import java.util.HashSet;
import java.util.Set;

/** An object of the C runtime. It is freed once it is closed and no call is using it. */
final class Handle {
    private static final ReferenceQueue<Handle> FORGOTTEN = new ReferenceQueue<>();
    private static final Set<Claim> CLAIMS = Collections.synchronizedSet(new HashSet<Claim>());

    /** Outlives a handle that nobody closed. Cleaner does this only from Android 13. */
    private static final class Claim extends PhantomReference<Handle> {
        final int kind;
        final long pointer;

        Claim(Handle handle, int kind, long pointer) {
            super(handle, FORGOTTEN);
            this.kind = kind;
            this.pointer = pointer;
        }

        void free() {
            if (CLAIMS.remove(this)) Native.release(kind, pointer);
        }
    }

    private final String noun;
    private final Claim claim;
    private int users;
    private boolean isClosed;

    Handle(String noun, int kind, long pointer) {
        this.noun = noun;
        claim = new Claim(this, kind, pointer);
        CLAIMS.add(claim);
    }

    /** Before a C object is made: loads the library, and frees what the app has lost hold of. */
    static void prepare() {
        Native.loadLibrary();
        for (Reference<?> claim; (claim = FORGOTTEN.poll()) != null; ) ((Claim) claim).free();
    }

    /** The pointer, which is valid until {@link #leave}. */
    synchronized long enter() {
        if (isClosed) throw closed();
        users++;
        return claim.pointer;
    }

    /** The same, but 0 if it is closed. */
    synchronized long enterIfOpen() {
        return isClosed ? 0 : enter();
    }

    IllegalStateException closed() {
        return new IllegalStateException("The " + noun + " is closed.");
    }

    void leave() {
        synchronized (this) {
            if (--users > 0 || !isClosed) return;
        }
        claim.free();
    }

    void close() {
        synchronized (this) {
            isClosed = true;
            if (users > 0) return;
        }
        claim.free();
    }
}
