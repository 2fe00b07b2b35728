/* The C side of RunTimes.java. It reads its own clock, so no part of JNI is in its times. */
#define _POSIX_C_SOURCE 200809L
#include <jni.h>
#include <time.h>

#include "clmlc.h"

enum { MOST_BUFFERS = 8 };

static jlong nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (jlong)now.tv_sec * 1000000000 + now.tv_nsec;
}

static clmlc_status run_with_copies(clmlc_module *module, const clmlc_span *spans, size_t inputs) {
    for (size_t i = 0; i < inputs; i++)
        if (clmlc_set_input(module, i, spans[i].data, spans[i].bytes)) return CLMLC_ERROR_ARGUMENT;
    clmlc_status status = clmlc_run(module);
    return status ? status : clmlc_get_output(module, 0, spans[inputs].data, spans[inputs].bytes);
}

/* The buffers are the inputs, and then the first output. */
JNIEXPORT jlong JNICALL Java_RunTimes_timeInC(JNIEnv *env, jclass owner, jlong pointer,
                                              jobjectArray buffers, jboolean copies) {
    clmlc_module *module = (clmlc_module *)(uintptr_t)pointer;
    clmlc_span spans[MOST_BUFFERS];
    size_t inputs = (size_t)(*env)->GetArrayLength(env, buffers) - 1;
    if (inputs >= MOST_BUFFERS) (*env)->FatalError(env, "The model has too many inputs.");
    for (size_t i = 0; i <= inputs; i++) {
        jobject buffer = (*env)->GetObjectArrayElement(env, buffers, (jsize)i);
        spans[i] = (clmlc_span){i < inputs ? i : 0, (*env)->GetDirectBufferAddress(env, buffer),
                                (size_t)(*env)->GetDirectBufferCapacity(env, buffer)};
    }
    jlong start = nanoseconds();
    if (copies ? run_with_copies(module, spans, inputs)
               : clmlc_run_with(module, spans, inputs, spans + inputs, 1))
        (*env)->FatalError(env, clmlc_last_error());
    return nanoseconds() - start;
}
