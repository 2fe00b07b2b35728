/* An OpenCL layer (OPENCL_LAYERS) that gives any driver Qualcomm's hints and recordable queues, and
 * logs calls to LAYER_LOG. It follows how open-source engines call them, not a real driver.
 *
 * LAYER_GROUP limits work-groups. LAYER_NAME renames the device. LAYER_FAULT is "refuse" (to
 * record), "wait" (each wait ends in an error), or "crash", "hang" or "launch" (an error), in a
 * kernel with tanh in its name.
 */
#include "layer.h"

#include <signal.h>

/* Positions in the ICD dispatch table. */
enum {
    DEVICE_INFO = 3,
    CREATE_CONTEXT = 4,
    CREATE_QUEUE = 9,
    CREATE_PROGRAM = 26,
    RELEASE_KERNEL = 37,
    KERNEL_INFO = 39,
    GROUP_INFO = 40,
    WAIT = 41,
    FLUSH = 46,
    FINISH = 47,
    READ_BUFFER = 48,
    WRITE_BUFFER = 49,
    LAUNCH = 59,
    FIND_EXTENSION = 107,
    CLONE_KERNEL = 137
};
enum { MOST_RECORDED = 2, INVALID_OPERATION = -59, KERNEL_FUNCTION_NAME = 0x1190 };

typedef struct recording {
    size_t count;
    struct {
        cl_kernel kernel;
        cl_uint axes;
        size_t global[3], local[3];
    } launches[MOST_RECORDED];
} recording;

static cl_command_queue recordable;
static recording *open_recording;

static bool fault_is(const char *name) {
    return getenv("LAYER_FAULT") && !strcmp(getenv("LAYER_FAULT"), name);
}

static cl_int device_info(cl_device_id id, cl_uint name, size_t room, void *value, size_t *size) {
    const char *renamed = getenv("LAYER_NAME");
    if (name == CL_DEVICE_NAME && renamed)
        return answer(renamed, strlen(renamed) + 1, room, value, size);
    if (name == 0x41DE) return answer(&(cl_uint){MOST_RECORDED}, 4, room, value, size);
    if (name != CL_DEVICE_EXTENSIONS)
        return BELOW(DEVICE_INFO, GetDeviceInfo)(id, name, room, value, size);
    char all[8192] = "cl_qcom_perf_hint cl_qcom_priority_hint cl_qcom_recordable_queues ";
    BELOW(DEVICE_INFO, GetDeviceInfo)(id, name, sizeof all - 100, all + strlen(all), NULL);
    return answer(all, strlen(all) + 1, room, value, size);
}

static cl_context create_context(const intptr_t *given, cl_uint count, const cl_device_id *ids,
                                 void *notify, void *data, cl_int *code) {
    intptr_t kept[16] = {0}, *next = kept;
    for (; given && *given; given += 2) {
        if (given[0] == 0x40C2 || given[0] == 0x40C9)
            note("%s %X", given[0] == 0x40C2 ? "performance" : "priority", (unsigned)given[1]);
        else
            *next++ = given[0], *next++ = given[1];
    }
    return BELOW(CREATE_CONTEXT, CreateContext)(kept, count, ids, notify, data, code);
}

static cl_int set_hint(cl_context context, cl_uint hint) {
    note("performance %X", hint);
    return context ? 0 : INVALID_OPERATION;
}

static cl_command_queue create_queue(cl_context context, cl_device_id id, cl_ulong flags,
                                     cl_int *code) {
    bool records = flags == 0x40000000;
    cl_command_queue queue =
        BELOW(CREATE_QUEUE, CreateCommandQueue)(context, id, records ? 0 : flags, code);
    if (records || queue == recordable) recordable = records ? queue : NULL;
    return queue;
}

static cl_program create_program(cl_context context, cl_uint count, const char **texts,
                                 const size_t *lengths, cl_int *code) {
    note("compile");
    return BELOW(CREATE_PROGRAM, CreateProgramWithSource)(context, count, texts, lengths, code);
}

static cl_int group_info(cl_kernel kernel, cl_device_id id, cl_uint name, size_t room, void *value,
                         size_t *size) {
    if (name != CL_KERNEL_WORK_GROUP_SIZE || !getenv("LAYER_GROUP"))
        return BELOW(GROUP_INFO, GetKernelWorkGroupInfo)(kernel, id, name, room, value, size);
    size_t limit = strtoul(getenv("LAYER_GROUP"), NULL, 10);
    return answer(&limit, sizeof limit, room, value, size);
}

static cl_int flush(cl_command_queue queue) {
    note("flush");
    return BELOW(FLUSH, Flush)(queue);
}

static cl_int waited(cl_int code) { return fault_is("wait") ? INVALID_OPERATION : code; }

static cl_int finish(cl_command_queue queue) { return waited(BELOW(FINISH, Finish)(queue)); }

static cl_int wait_for(cl_uint count, const cl_event *events) {
    return waited(BELOW(WAIT, WaitForEvents)(count, events));
}

static cl_int read_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocks, size_t offset,
                          size_t bytes, void *data, cl_uint waits, const cl_event *list,
                          cl_event *event) {
    note("read %zu", bytes);
    return BELOW(READ_BUFFER, EnqueueReadBuffer)(queue, buffer, blocks, offset, bytes, data, waits,
                                                 list, event);
}

static cl_int write_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocks, size_t offset,
                           size_t bytes, const void *data, cl_uint waits, const cl_event *list,
                           cl_event *event) {
    note("write %zu", bytes);
    return BELOW(WRITE_BUFFER, EnqueueWriteBuffer)(queue, buffer, blocks, offset, bytes, data,
                                                   waits, list, event);
}

static cl_int record(cl_kernel kernel, cl_uint axes, const size_t *global, const size_t *local) {
    recording *open = open_recording;
    if (open->count == MOST_RECORDED || fault_is("refuse")) return INVALID_OPERATION;
    /* A clone keeps the arguments as they are now. */
    open->launches[open->count].kernel =
        ((cl_kernel(*)(cl_kernel, cl_int *))below[CLONE_KERNEL])(kernel, NULL);
    open->launches[open->count].axes = axes;
    memcpy(open->launches[open->count].global, global, axes * sizeof *global);
    memcpy(open->launches[open->count++].local, local, axes * sizeof *local);
    return 0;
}

static cl_int launch(cl_command_queue queue, cl_kernel kernel, cl_uint axes, const size_t *offset,
                     const size_t *global, const size_t *local, cl_uint waits, const cl_event *list,
                     cl_event *event) {
    if (queue == recordable && open_recording)
        return event ? INVALID_OPERATION : record(kernel, axes, global, local);
    char name[256] = "";
    ((cl_int(*)(cl_kernel, CL_QUERY))below[KERNEL_INFO])(kernel, KERNEL_FUNCTION_NAME, sizeof name,
                                                         name, NULL);
    if (strstr(name, "tanh") && fault_is("crash")) raise(SIGKILL);
    if (strstr(name, "tanh") && fault_is("hang")) note("hang %d", (int)getpid()), sleep(120);
    if (strstr(name, "tanh") && fault_is("launch")) return INVALID_OPERATION;
    note("launch %zux%zux%zu%s", local[0], axes > 1 ? local[1] : 1, axes > 2 ? local[2] : 1,
         event ? " event" : "");
    return BELOW(LAUNCH, EnqueueNDRangeKernel)(queue, kernel, axes, offset, global, local, waits,
                                               list, event);
}

static recording *new_recording(cl_command_queue queue, cl_int *code) {
    *code = queue == recordable && !open_recording ? 0 : INVALID_OPERATION;
    return *code ? NULL : (open_recording = calloc(1, sizeof(recording)));
}

static cl_int end_recording(recording *ended) {
    if (ended != open_recording) return INVALID_OPERATION;
    open_recording = NULL;
    return 0;
}

static cl_int release_recording(recording *released) {
    while (released->count)
        BELOW(RELEASE_KERNEL, ReleaseKernel)(released->launches[--released->count].kernel);
    free(released);
    return 0;
}

static cl_int replay(cl_command_queue queue, recording *played, size_t n0, void *p0, size_t n1,
                     void *p1, size_t n2, void *p2, size_t n3, void *p3, cl_uint waits, void *list,
                     void *event) {
    if (n0 || p0 || n1 || p1 || n2 || p2 || n3 || p3 || waits || list || event || open_recording)
        return INVALID_OPERATION;
    note("replay %zu", played->count);
    cl_int code = 0;
    for (size_t i = 0; i < played->count && !code; i++)
        code = BELOW(LAUNCH, EnqueueNDRangeKernel)(
            queue, played->launches[i].kernel, played->launches[i].axes, NULL,
            played->launches[i].global, played->launches[i].local, 0, NULL, NULL);
    return code;
}

static void *find_extension(cl_platform_id platform, const char *name) {
    if (!strcmp(name, "clSetPerfHintQCOM")) return set_hint;
    if (!strcmp(name, "clNewRecordingQCOM")) return new_recording;
    if (!strcmp(name, "clEndRecordingQCOM")) return end_recording;
    if (!strcmp(name, "clReleaseRecordingQCOM")) return release_recording;
    if (!strcmp(name, "clEnqueueRecordingQCOM")) return replay;
    return BELOW(FIND_EXTENSION, GetExtensionFunctionAddressForPlatform)(platform, name);
}

static void intercept(void) {
    ours[DEVICE_INFO] = device_info;
    ours[CREATE_CONTEXT] = create_context;
    ours[CREATE_QUEUE] = create_queue;
    ours[CREATE_PROGRAM] = create_program;
    ours[GROUP_INFO] = group_info;
    ours[WAIT] = wait_for;
    ours[FLUSH] = flush;
    ours[FINISH] = finish;
    ours[READ_BUFFER] = read_buffer;
    ours[WRITE_BUFFER] = write_buffer;
    ours[LAUNCH] = launch;
    ours[FIND_EXTENSION] = find_extension;
}
