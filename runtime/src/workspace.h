/* The device, the context, the queues and the built programs that modules share. */
#ifndef CLM_WORKSPACE_H
#define CLM_WORKSPACE_H

#include "hash.h"
#include "opencl.h"
#include "system.h"

enum { CLM_PROGRAMS_IN_MEMORY = 512 };

typedef struct clm_device {
    clmlc_device facts;
    cl_device_id id;
    cl_platform_id platform;
    size_t max_item_sizes[3];
    bool is_discrete; /* A GPU with memory of its own, as no phone has. */
    /* Each is 0 if the driver does not say. The last two are in texels. */
    cl_uint base_alignment_bits, pitch_alignment, image_base_alignment;
    char name[256], platform_name[256], driver[1024], label[520];
    char *extensions;
} clm_device;

struct clmlc_workspace {
    long references; /* The caller's, and one for each module. */
    clm_device device;
    cl_context context;
    cl_command_queue queue;
    char cache_directory[CLM_PATH_BYTES];
    void (*on_build)(void *context, size_t built, size_t total);
    void *on_build_context;

    clm_mutex lock; /* For the fields below. */
    cl_command_queue profiling_queue;
    struct {
        char key[CLM_HEX_BYTES];
        cl_program program;
    } recent[CLM_PROGRAMS_IN_MEMORY];
    size_t programs_kept;
};

/* The caller frees `device->extensions`, after a failure too. */
clmlc_status clm_describe_device(cl_device_id id, clm_device *device);
clmlc_status clm_choose_device(const char *request, cl_device_id *id);
bool clm_has_extension(const clm_device *device, const char *name);

/* quirks.c */
bool clm_allows_arena(const clm_device *device, bool with_images);
clmlc_status clm_build_threads(const clm_device *device, size_t *threads);

/* A second queue, since the first may be the caller's and profiling slows every launch. */
clmlc_status clm_profiling_queue(clmlc_workspace *workspace, cl_command_queue *queue);

/* Warms the cache, on as many threads as the driver bears. Failures are left to clm_get_program.
 * It overwrites `sources`. */
clmlc_status clm_prebuild(clmlc_workspace *workspace, clm_bytes *sources, size_t count);
/* From memory, from disk or from `source`, which a zero byte follows. The caller releases it. */
clmlc_status clm_get_program(clmlc_workspace *workspace, clm_bytes source, cl_program *program);

#endif
