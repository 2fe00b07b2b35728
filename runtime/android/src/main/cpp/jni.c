/* The functions of dev.clmlc.Native. Java keeps the pointers alive, and has threads take turns. */
#include <jni.h>
#include <stdlib.h>
#include <string.h>

#include <clmlc.h>

#define NATIVE(type, name, ...)                                                                    \
    JNIEXPORT type JNICALL Java_dev_clmlc_Native_##name(JNIEnv *env, jclass owner, __VA_ARGS__)

/* As in Native.java. */
enum { WORKSPACE, MODEL, MODULE, GENERATOR };
enum { INPUTS, OUTPUTS, STATE };
enum { STOPPED = -1, CANCELLED = -2 };

typedef struct constructor {
    const char *name, *signature;
    jclass type;
    jmethodID method;
} constructor;

/* consumer-rules.pro keeps these from the shrinker. */
enum { EXCEPTION, DEVICE, TENSOR, STEP_TIME, CONSTRUCTORS };
static constructor constructors[CONSTRUCTORS] = {
    {.name = "dev/clmlc/ClmlcException", .signature = "(I[B)V"},
    {.name = "dev/clmlc/Device", .signature = "([B[B[BIJ)V"},
    {.name = "dev/clmlc/Tensor", .signature = "([B[B[IJZ)V"},
    {.name = "dev/clmlc/StepTime", .signature = "([B[BD)V"},
};

JNIEXPORT jint JNICALL JNI_OnLoad(JavaVM *machine, void *reserved) {
    JNIEnv *env;
    if ((*machine)->GetEnv(machine, (void **)&env, JNI_VERSION_1_6)) return JNI_ERR;
    for (constructor *each = constructors; each < constructors + CONSTRUCTORS; each++) {
        jclass type = (*env)->FindClass(env, each->name);
        if (type) each->method = (*env)->GetMethodID(env, type, "<init>", each->signature);
        if (each->method) each->type = (*env)->NewGlobalRef(env, type);
        if (each->type) continue;
        /* So that the failure is an UnsatisfiedLinkError, whatever is missing. */
        (*env)->ExceptionClear(env);
        return JNI_ERR;
    }
    return JNI_VERSION_1_6;
}

static void *pointer(jlong handle) { return (void *)(uintptr_t)handle; }
static jlong handle_of(const void *object) { return (jlong)(uintptr_t)object; }
static bool has_thrown(JNIEnv *env) { return (*env)->ExceptionCheck(env); }

/* Each of these makers gives NULL once an exception is pending, so that they can be nested. */
#define CONSTRUCT(env, which, ...)                                                                 \
    (has_thrown(env) ? NULL                                                                        \
                     : (*env)->NewObject(env, constructors[which].type,                            \
                                         constructors[which].method, __VA_ARGS__))

static jbyteArray new_bytes(JNIEnv *env, const void *data, size_t size) {
    jbyteArray array = has_thrown(env) ? NULL : (*env)->NewByteArray(env, (jsize)size);
    if (array) (*env)->SetByteArrayRegion(env, array, 0, (jsize)size, data);
    return array;
}

static jbyteArray new_text(JNIEnv *env, const char *text) {
    return text ? new_bytes(env, text, strlen(text)) : NULL;
}

static jfloatArray new_matrix(JNIEnv *env, const float matrix[6]) {
    jfloatArray array = has_thrown(env) ? NULL : (*env)->NewFloatArray(env, 6);
    if (array) (*env)->SetFloatArrayRegion(env, array, 0, 6, matrix);
    return array;
}

static void raise_error(JNIEnv *env, clmlc_status status, const char *message) {
    jbyteArray text = new_text(env, message);
    jobject error = CONSTRUCT(env, EXCEPTION, (jint)status, text);
    if (error) (*env)->Throw(env, error);
}

static bool succeeded(JNIEnv *env, clmlc_status status) {
    if (status) raise_error(env, status, clmlc_last_error());
    return !status;
}

static void *allocate(JNIEnv *env, size_t count, size_t size) {
    void *memory = has_thrown(env) ? NULL : calloc(count + 1, size);
    if (!memory) raise_error(env, CLMLC_ERROR_MEMORY, "Out of memory.");
    return memory;
}

/* The caller frees it. NULL for a null array, or with an exception. */
static char *copy_text(JNIEnv *env, jbyteArray array) {
    if (!array || has_thrown(env)) return NULL;
    jsize size = (*env)->GetArrayLength(env, array);
    jbyte *text = allocate(env, (size_t)size, 1);
    if (text) (*env)->GetByteArrayRegion(env, array, 0, size, text);
    return (char *)text;
}

/* The caller frees them. The array keeps the buffers alive until the call returns. */
static clmlc_span *read_spans(JNIEnv *env, jobjectArray buffers, jlongArray places, size_t *count) {
    *count = (size_t)(*env)->GetArrayLength(env, buffers);
    clmlc_span *spans = allocate(env, *count, sizeof *spans);
    for (jsize i = 0; spans && (size_t)i < *count; i++) {
        jlong place[3];
        (*env)->GetLongArrayRegion(env, places, 3 * i, 3, place);
        jobject buffer = (*env)->GetObjectArrayElement(env, buffers, i);
        char *start = (*env)->GetDirectBufferAddress(env, buffer);
        (*env)->DeleteLocalRef(env, buffer);
        if (start) start += place[1];
        spans[i] = (clmlc_span){(size_t)place[0], start, (size_t)place[2]};
    }
    return spans;
}

NATIVE(void, release, jint kind, jlong object) {
    if (kind == WORKSPACE) clmlc_workspace_release(pointer(object));
    if (kind == MODEL) clmlc_model_release(pointer(object));
    if (kind == MODULE) clmlc_module_release(pointer(object));
    if (kind == GENERATOR) clmlc_generator_release(pointer(object));
}

NATIVE(jlong, createWorkspace, jbyteArray device, jbyteArray cache, jint performance,
       jint priority) {
    char *request = copy_text(env, device), *folder = copy_text(env, cache);
    clmlc_options options = {.size = sizeof options,
                             .device = request,
                             .cache_directory = folder,
                             .performance = (clmlc_hint)performance,
                             .priority = (clmlc_hint)priority};
    clmlc_workspace *workspace = NULL;
    if (!has_thrown(env)) succeeded(env, clmlc_workspace_create(&options, &workspace));
    free(request);
    free(folder);
    return handle_of(workspace);
}

NATIVE(jobject, device, jlong workspace) {
    const clmlc_device *device = clmlc_workspace_device(pointer(workspace));
    jbyteArray name = new_text(env, device->name), driver = new_text(env, device->driver);
    jbyteArray kind = new_text(env, device->kind);
    return CONSTRUCT(env, DEVICE, name, driver, kind, (jint)device->adreno_model,
                     (jlong)device->memory_bytes);
}

NATIVE(jlong, openFile, jbyteArray path) {
    char *name = copy_text(env, path);
    clmlc_model *model = NULL;
    if (!has_thrown(env)) succeeded(env, clmlc_model_open(name, &model));
    free(name);
    return handle_of(model);
}

NATIVE(jlong, openDescriptor, jint descriptor, jlong offset, jlong length) {
    clmlc_model *model;
    succeeded(env,
              clmlc_model_from_descriptor(descriptor, (uint64_t)offset, (uint64_t)length, &model));
    return handle_of(model);
}

NATIVE(jbyteArray, entryName, jlong model, jint index) {
    const clmlc_entry *entry = clmlc_model_entry(pointer(model), (size_t)index);
    return entry ? new_text(env, entry->name) : NULL;
}

static const clmlc_tensor *find_tensor(const clmlc_model *model, size_t entry_index, jint list,
                                       size_t index) {
    if (list == STATE) return clmlc_model_state(model, index);
    const clmlc_entry *entry = clmlc_model_entry(model, entry_index);
    if (list == INPUTS) return index < entry->input_count ? &entry->inputs[index] : NULL;
    return index < entry->output_count ? &entry->outputs[index] : NULL;
}

NATIVE(jobject, tensor, jlong model, jint entry, jint list, jint index) {
    const clmlc_tensor *tensor = find_tensor(pointer(model), (size_t)entry, list, (size_t)index);
    if (!tensor) return NULL;
    jsize rank = (jsize)tensor->rank;
    jintArray shape = (*env)->NewIntArray(env, rank);
    if (shape && rank) (*env)->SetIntArrayRegion(env, shape, 0, rank, (const jint *)tensor->shape);
    jbyteArray name = new_text(env, tensor->name), dtype = new_text(env, tensor->dtype);
    return CONSTRUCT(env, TENSOR, name, dtype, shape, (jlong)tensor->bytes,
                     (jboolean)tensor->varies);
}

NATIVE(jbyteArray, attachment, jlong model, jbyteArray wanted) {
    char *name = copy_text(env, wanted);
    const void *data = NULL;
    size_t bytes = 0;
    if (!has_thrown(env))
        succeeded(env, clmlc_model_attachment(pointer(model), name, &data, &bytes));
    free(name);
    if (bytes > INT32_MAX)
        raise_error(env, CLMLC_ERROR_MEMORY, "The attachment is larger than an array can be.");
    return new_bytes(env, data, bytes);
}

NATIVE(jlong, peakMemory, jlong model, jlong workspace) {
    return (jlong)clmlc_model_peak_memory(pointer(model), pointer(workspace));
}

NATIVE(void, checkFit, jlong model, jlong workspace) {
    succeeded(env, clmlc_model_fits(pointer(model), pointer(workspace)));
}

NATIVE(jlong, load, jlong workspace, jlong model) {
    clmlc_module *module;
    succeeded(env, clmlc_module_load(pointer(workspace), pointer(model), &module));
    return handle_of(module);
}

NATIVE(jlong, entry, jlong module, jbyteArray wanted) {
    char *name = copy_text(env, wanted);
    clmlc_module *entry = NULL;
    if (!has_thrown(env)) succeeded(env, clmlc_module_entry(pointer(module), name, &entry));
    free(name);
    return handle_of(entry);
}

NATIVE(jbyteArray, warning, jlong module) {
    return new_text(env, clmlc_module_warning(pointer(module)));
}

NATIVE(void, run, jlong entry, jobjectArray buffers, jlongArray places, jint input_count) {
    size_t count, inputs = (size_t)input_count;
    clmlc_span *spans = read_spans(env, buffers, places, &count);
    if (!spans) return;
    succeeded(env, clmlc_run_with(pointer(entry), spans, inputs, spans + inputs, count - inputs));
    free(spans);
}

static jobjectArray new_step_times(JNIEnv *env, const clmlc_step_time *rows, size_t count) {
    jobjectArray times =
        (*env)->NewObjectArray(env, (jsize)count, constructors[STEP_TIME].type, NULL);
    for (size_t i = 0; i < count && !has_thrown(env); i++) {
        jbyteArray name = new_text(env, rows[i].name), backend = new_text(env, rows[i].backend);
        jobject time = CONSTRUCT(env, STEP_TIME, name, backend, rows[i].milliseconds);
        if (time) (*env)->SetObjectArrayElement(env, times, (jsize)i, time);
        /* Android 7 has room for only 512 of these. */
        (*env)->DeleteLocalRef(env, time);
        (*env)->DeleteLocalRef(env, backend);
        (*env)->DeleteLocalRef(env, name);
    }
    return times;
}

NATIVE(jobjectArray, profile, jlong entry, jobjectArray inputs, jlongArray places) {
    size_t count;
    clmlc_span *spans = read_spans(env, inputs, places, &count);
    if (!spans) return NULL;
    clmlc_status status = CLMLC_OK;
    for (size_t i = 0; i < count && !status; i++)
        status = clmlc_set_input(pointer(entry), spans[i].index, spans[i].data, spans[i].bytes);
    free(spans);
    const clmlc_step_time *rows = NULL;
    if (!status) status = clmlc_profile(pointer(entry), &rows, &count);
    return succeeded(env, status) ? new_step_times(env, rows, count) : NULL;
}

NATIVE(void, outputShape, jlong entry, jint index, jintArray shape) {
    jsize rank = (*env)->GetArrayLength(env, shape);
    uint32_t *sides = allocate(env, (size_t)rank, sizeof *sides);
    if (sides &&
        succeeded(env, clmlc_get_output_shape(pointer(entry), (size_t)index, sides, (size_t)rank)))
        (*env)->SetIntArrayRegion(env, shape, 0, rank, (const jint *)sides);
    free(sides);
}

NATIVE(void, transferState, jlong module, jobjectArray buffer, jlongArray place, jboolean sets) {
    size_t count;
    clmlc_span *span = read_spans(env, buffer, place, &count);
    if (!span) return;
    succeeded(env, sets ? clmlc_set_state(pointer(module), span->index, span->data, span->bytes)
                        : clmlc_get_state(pointer(module), span->index, span->data, span->bytes));
    free(span);
}

NATIVE(void, reset, jlong module) { succeeded(env, clmlc_reset_state(pointer(module))); }

NATIVE(jlong, createGenerator, jlong model, jlong module) {
    clmlc_generator *generator;
    succeeded(env, clmlc_generator_create(pointer(model), pointer(module), &generator));
    return handle_of(generator);
}

NATIVE(jint, context, jlong generator) {
    return (jint)clmlc_generator_language(pointer(generator))->context;
}

NATIVE(void, prompt, jlong generator, jintArray tokens, jfloat temperature, jint top_k,
       jfloat top_p, jint seed) {
    clmlc_sampling sampling = {sizeof sampling, temperature, (uint32_t)top_k, top_p,
                               (uint32_t)seed};
    size_t count = (size_t)(*env)->GetArrayLength(env, tokens);
    jint *ids = (*env)->GetIntArrayElements(env, tokens, NULL);
    if (has_thrown(env)) return;
    clmlc_status status = clmlc_generator_prompt(pointer(generator), ids, count, &sampling);
    if (ids) (*env)->ReleaseIntArrayElements(env, tokens, ids, JNI_ABORT);
    succeeded(env, status);
}

NATIVE(jint, next, jlong generator) {
    int32_t token = 0;
    bool is_stop = false;
    clmlc_status status = clmlc_generator_next(pointer(generator), &token, &is_stop);
    if (status == CLMLC_ERROR_CANCELLED) return CANCELLED;
    succeeded(env, status);
    return is_stop ? STOPPED : token;
}

NATIVE(void, cancel, jlong generator) { clmlc_generator_cancel(pointer(generator)); }

NATIVE(jfloatArray, frameMatrix, jint frame_height, jint frame_width, jint height, jint width,
       jint rotation, jboolean mirror, jint resize) {
    float matrix[6] = {0};
    succeeded(env,
              clmlc_frame_matrix((uint32_t)frame_height, (uint32_t)frame_width, (uint32_t)height,
                                 (uint32_t)width, rotation, mirror, (clmlc_resize)resize, matrix));
    return new_matrix(env, matrix);
}

NATIVE(jfloatArray, cropMatrix, jfloat x, jfloat y, jfloat crop_width, jfloat crop_height,
       jfloat angle, jint height, jint width) {
    float centre[] = {x, y}, sides[] = {crop_width, crop_height}, matrix[6] = {0};
    succeeded(env,
              clmlc_crop_matrix(centre, sides, angle, (uint32_t)height, (uint32_t)width, matrix));
    return new_matrix(env, matrix);
}

NATIVE(void, toFrame, jfloatArray points, jint columns, jfloatArray given) {
    float matrix[6];
    (*env)->GetFloatArrayRegion(env, given, 0, 6, matrix);
    size_t count = (size_t)((*env)->GetArrayLength(env, points) / columns);
    jfloat *numbers = count ? (*env)->GetFloatArrayElements(env, points, NULL) : NULL;
    if (!numbers) return;
    clmlc_status status = clmlc_to_frame(numbers, count, (size_t)columns, matrix);
    (*env)->ReleaseFloatArrayElements(env, points, numbers, 0);
    succeeded(env, status);
}
