/* What each OpenCL layer (OPENCL_LAYERS) of the tests needs. They log calls to LAYER_LOG. */
#define _DEFAULT_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../runtime/src/opencl.h"

enum { ENTRIES = 138 };

static void *const *below;
static void *ours[ENTRIES];
#define BELOW(position, name) ((__typeof__(cl.name))below[position])

/* Fills `ours`. */
static void intercept(void);

static void note(const char *format, ...) {
    FILE *log = getenv("LAYER_LOG") ? fopen(getenv("LAYER_LOG"), "a") : NULL;
    if (!log) return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(log, format, arguments);
    va_end(arguments);
    fputc('\n', log);
    fclose(log);
}

static cl_int answer(const void *data, size_t bytes, size_t room, void *value, size_t *size) {
    if (value && room < bytes) return -30;
    if (value) memcpy(value, data, bytes);
    if (size) *size = bytes;
    return 0;
}

cl_int clGetLayerInfo(cl_uint name, size_t room, void *value, size_t *size) {
    enum { LAYER_API_VERSION = 0x4240 };
    return name == LAYER_API_VERSION ? answer(&(cl_uint){100}, 4, room, value, size) : -30;
}

cl_int clInitLayer(cl_uint entries, void *const *target, cl_uint *count, void ***table) {
    if (entries < ENTRIES) return -30;
    below = target;
    intercept();
    *count = ENTRIES;
    *table = ours;
    return 0;
}

/* Newer loaders call these two instead. */
cl_int clInitLayerWithProperties(cl_uint entries, void *const *target, cl_uint *count,
                                 void ***table, const cl_ulong *properties) {
    (void)properties;
    return clInitLayer(entries, target, count, table);
}

cl_int clDeinitLayer(void) { return 0; }
