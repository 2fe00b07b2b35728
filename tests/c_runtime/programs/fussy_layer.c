/* An OpenCL layer that imitates the limits and faults of other drivers. It logs the life of each
 * memory object, and how many builds are under way as each one starts.
 *
 * LAYER_INFO_<hex> answers that query of a device or platform: with a number, a text or "fail".
 * LAYER_REFUSE_SUB_BUFFER=N and LAYER_REFUSE_VIEW=N refuse a context's Nth and all later ones.
 * LAYER_REFUSE_BUFFER=N refuses those of N bytes or more.
 * LAYER_BUILDS slows builds, so that they overlap. It is "slow", "crowded" (one that starts beside
 * another fails), "once" (the first fails) or "never" (all fail).
 */
#include "layer.h"

#include <pthread.h>

/* Positions in the ICD dispatch table. */
enum {
    PLATFORM_INFO = 1,
    DEVICE_INFO = 3,
    CREATE_CONTEXT = 4,
    CREATE_BUFFER = 14,
    RETAIN = 17,
    RELEASE = 18,
    BUILD = 30,
    CREATE_SUB_BUFFER = 82,
    CREATE_IMAGE = 96
};
enum { ALLOCATION_FAILURE = -4, OUT_OF_HOST_MEMORY = -6, INVALID_VALUE = -30 };

static struct counts {
    size_t sub_buffers, views, builds;
} made;

static const char *setting(cl_uint query) {
    char name[32];
    snprintf(name, sizeof name, "LAYER_INFO_%04X", query);
    return getenv(name);
}

static cl_int pretend(cl_uint query, size_t room, void *value, size_t *size) {
    const char *text = setting(query);
    char *end;
    cl_ulong number = strtoull(text, &end, 10);
    if (!strcmp(text, "fail")) return INVALID_VALUE;
    if (*end) return answer(text, strlen(text) + 1, room, value, size);
    return answer(&number, room, room, value, size);
}

static cl_int platform_info(cl_platform_id id, cl_uint query, size_t room, void *value,
                            size_t *size) {
    return setting(query) ? pretend(query, room, value, size)
                          : BELOW(PLATFORM_INFO, GetPlatformInfo)(id, query, room, value, size);
}

static cl_int device_info(cl_device_id id, cl_uint query, size_t room, void *value, size_t *size) {
    return setting(query) ? pretend(query, room, value, size)
                          : BELOW(DEVICE_INFO, GetDeviceInfo)(id, query, room, value, size);
}

static cl_context create_context(const intptr_t *properties, cl_uint count, const cl_device_id *ids,
                                 void *notify, void *data, cl_int *code) {
    made = (struct counts){0};
    return BELOW(CREATE_CONTEXT, CreateContext)(properties, count, ids, notify, data, code);
}

static bool refuses(const char *variable, size_t amount, cl_int *code) {
    if (!getenv(variable) || amount < strtoul(getenv(variable), NULL, 10)) return false;
    note("refuse");
    *code = ALLOCATION_FAILURE;
    return true;
}

static cl_mem noted(cl_mem object, const char *kind, size_t bytes) {
    if (object) note("make %p %s %zu", (void *)object, kind, bytes);
    return object;
}

static cl_mem create_buffer(cl_context context, cl_ulong flags, size_t bytes, void *data,
                            cl_int *code) {
    if (refuses("LAYER_REFUSE_BUFFER", bytes, code)) return NULL;
    cl_mem buffer = BELOW(CREATE_BUFFER, CreateBuffer)(context, flags, bytes, data, code);
    return noted(buffer, "buffer", flags & CL_MEM_ALLOC_HOST_PTR ? 0 : bytes);
}

static cl_mem create_sub_buffer(cl_mem whole, cl_ulong flags, cl_uint type, const void *region,
                                cl_int *code) {
    if (refuses("LAYER_REFUSE_SUB_BUFFER", ++made.sub_buffers, code)) return NULL;
    cl_mem part = BELOW(CREATE_SUB_BUFFER, CreateSubBuffer)(whole, flags, type, region, code);
    return noted(part, "sub-buffer", 0);
}

static cl_mem create_image(cl_context context, cl_ulong flags, const cl_image_format *format,
                           const cl_image_desc *shape, void *data, cl_int *code) {
    if (shape->buffer && refuses("LAYER_REFUSE_VIEW", ++made.views, code)) return NULL;
    cl_mem image = BELOW(CREATE_IMAGE, CreateImage)(context, flags, format, shape, data, code);
    size_t bytes = shape->width * shape->height * (format->type == CL_FLOAT ? 16 : 8);
    return shape->buffer ? noted(image, "view", 0) : noted(image, "image", bytes);
}

static cl_int retain(cl_mem object) {
    note("retain %p", (void *)object);
    return BELOW(RETAIN, RetainMemObject)(object);
}

static cl_int release(cl_mem object) {
    note("release %p", (void *)object);
    return BELOW(RELEASE, ReleaseMemObject)(object);
}

static cl_int build(cl_program program, cl_uint count, const cl_device_id *ids, const char *options,
                    void *notify, void *data) {
    static pthread_mutex_t driver = PTHREAD_MUTEX_INITIALIZER;
    static _Atomic int under_way;
    const char *fault = getenv("LAYER_BUILDS") ? getenv("LAYER_BUILDS") : "";
    int crowd = ++under_way;
    note("build %d", crowd);
    if (*fault) usleep(30000);
    /* The real driver gets one at a time, whatever it poses as. */
    pthread_mutex_lock(&driver);
    bool fails = !strcmp(fault, "never") || (!strcmp(fault, "crowded") && crowd > 1) ||
                 (!strcmp(fault, "once") && !made.builds++);
    if (fails) note("refuse");
    cl_int code = fails ? OUT_OF_HOST_MEMORY
                        : BELOW(BUILD, BuildProgram)(program, count, ids, options, notify, data);
    pthread_mutex_unlock(&driver);
    under_way--;
    return code;
}

static void intercept(void) {
    ours[PLATFORM_INFO] = platform_info;
    ours[DEVICE_INFO] = device_info;
    ours[CREATE_CONTEXT] = create_context;
    ours[CREATE_BUFFER] = create_buffer;
    ours[CREATE_SUB_BUFFER] = create_sub_buffer;
    ours[CREATE_IMAGE] = create_image;
    ours[RETAIN] = retain;
    ours[RELEASE] = release;
    ours[BUILD] = build;
}
