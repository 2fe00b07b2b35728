/**
 * Runs .clmlc files on a phone's GPU. Open a {@link dev.clmlc.Model} and a {@link
 * dev.clmlc.Workspace}, and load the one on the other.
 *
 * <p>Any thread may call anything, and calls on one module take turns. {@code close} never waits:
 * calls that are under way end first, and later ones throw {@link java.lang.IllegalStateException}.
 * Objects may be closed in any order.
 *
 * <p>Buffers are direct and in native byte order. A call uses a buffer from its position to its
 * limit, and moves neither.
 */
package dev.clmlc;
