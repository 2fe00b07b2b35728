/* What a runtime calls to run CLML steps. The shim, libclmlc_clml.so, exports it.
 *
 * Handles are OpenCL's, passed as pointers, so this file needs no OpenCL header. The shim reads
 * CLML_TUNING_CACHE, CLML_IS_TUNING_RUN, CLMLC_CLML_RECORD and CLMLC_CLML_ON_CHIP by itself.
 */
#ifndef CLMLC_CLML_H
#define CLMLC_CLML_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CLMLC_CLML_ABI 1
/* The size of each `message` buffer. */
#define CLMLC_CLML_MESSAGE 512

/* All the CLML steps of one plan. They share their working memory. */
typedef struct clmlc_clml_model clmlc_clml_model;

/* Looks up a function of the OpenCL library. `dlsym` fits. */
typedef void *(*clmlc_clml_find)(void *library, const char *name);

/* The `program` blob of a step. */
typedef struct {
  const void *data;
  size_t size;
} clmlc_clml_program;

/* Makes the tensors and ops of each program, allocates their memory and writes their weights.
 * It keeps neither `queue` nor `programs`. `abi` is CLMLC_CLML_ABI.
 * On failure it returns NULL with the cause in `message`: run the fallback plan.
 * On success `message` is empty, or holds a warning. */
clmlc_clml_model *clmlc_clml_load(uint32_t abi, clmlc_clml_find find, void *library, void *context,
                                  void *device, void *queue, const clmlc_clml_program *programs,
                                  uint32_t program_count, char *message);

/* Enqueues one program and does not wait. `buffers` are the cl_mem of the step's reads, then those
 * of its writes. `events` is NULL, or has room for one cl_event per call of the step; the caller
 * releases them, even after a failure. An entry stays NULL if an earlier event covers its call.
 * Returns 0, or else the cause is in `message`. */
int clmlc_clml_enqueue(clmlc_clml_model *model, uint32_t program, void *queue, void *const *buffers,
                       uint32_t buffer_count, void **events, char *message);

/* Such as "CLML V4", or "simulated CLML V4". Show it beside any timing. */
const char *clmlc_clml_describe(const clmlc_clml_model *model);

/* Call it once the queue has finished. Returns 0, or else the cause is in `message`. */
int clmlc_clml_release(clmlc_clml_model *model, char *message);

#ifdef __cplusplus
}
#endif
#endif
