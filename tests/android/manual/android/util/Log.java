package android.util;

/** Stands in for Android's. */
public final class Log {
    public static void w(String tag, String message) {
        System.out.println(tag + ": " + message);
    }
}
