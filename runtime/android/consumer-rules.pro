# The functions of jni.c are found by these names.
-keepclasseswithmembernames class dev.clmlc.Native { native <methods>; }

# jni.c looks up all of these as it is loaded, whichever the app uses.
-keep class dev.clmlc.ClmlcException { <init>(int, byte[]); }
-keep class dev.clmlc.Device { <init>(byte[], byte[], byte[], int, long); }
-keep class dev.clmlc.StepTime { <init>(byte[], byte[], double); }
-keep class dev.clmlc.Tensor { <init>(byte[], byte[], int[], long, boolean); }
