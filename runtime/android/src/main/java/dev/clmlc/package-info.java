/**
 * Runs .clmlc files on a phone's GPU. Open a {@link dev.clmlc.Model} and a {@link
 * dev.clmlc.Workspace}, and load the one on the other.
 *
 * <p>Any thread may call anything, and calls on one module take turns. Objects may be closed in any
 * order. {@code close} does not wait for calls that are under way, which still use their buffers;
 * later ones throw {@link java.lang.IllegalStateException}. It may wait for the workspace's other
 * work, so keep it off the UI thread.
 *
 * <p>Buffers are direct and in native byte order. A call uses a buffer from its position to its
 * limit, and moves neither.
 */
package dev.clmlc;
