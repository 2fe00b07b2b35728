/* The words with which a run says whether it failed, and how long its outputs are. They come back
 * with the outputs, so they cost no wait. */
#include <string.h>

#include "module.h"

size_t clm_status_bytes(const clm_plan *plan) {
    return plan->status ? plan->status->facts.bytes : 0;
}

static uint32_t *words_of(const clmlc_module *module, size_t run) {
    return module->statuses + run * module->plan->status->elements;
}

/* Runs in flight end together, with the first fault, so only the first of them needs this. */
clmlc_status clm_clear_status(clmlc_module *module, cl_command_queue queue) {
    const clm_plan *plan = module->plan;
    bool is_needed = plan->reports && plan->status && !module->status_is_clear;
    module->status_is_clear = false;
    if (!is_needed || module->runs_in_flight) return CLMLC_OK;
    uint32_t *zeros = memset(words_of(module, 0), 0, clm_status_bytes(plan));
    return clm_check(cl.EnqueueWriteBuffer(queue, module->objects[plan->status - plan->tensors],
                                           false, 0, clm_status_bytes(plan), zeros, 0, NULL, NULL),
                     "clear the status");
}

clmlc_status clm_fetch_status(clmlc_module *module, cl_command_queue queue) {
    const clm_plan *plan = module->plan;
    if (!plan->status) return CLMLC_OK;
    uint32_t *words = words_of(module, module->runs_in_flight);
    TRY(clm_check(cl.EnqueueReadBuffer(queue, module->objects[plan->status - plan->tensors], false,
                                       0, clm_status_bytes(plan), words, 0, NULL, NULL),
                  "read the status"));
    module->last_status = words;
    module->runs_in_flight++;
    return CLMLC_OK;
}

static clmlc_status first_fault(const clmlc_module *module, size_t runs) {
    for (size_t run = 0; run < runs; run++) {
        const uint32_t *words = words_of(module, run);
        /* An overflow can make a check fail, so it comes first. */
        uint32_t fault = module->plan->reports ? words[module->plan->status->elements - 1] : 0;
        if (!fault) fault = *words;
        if (fault > module->plan->fault_count)
            return clm_fail(CLMLC_ERROR_DEVICE,
                            "The device gave a run an impossible status. Try `clmlc verify`.");
        if (fault) return clm_fail(CLMLC_ERROR_RUN, "%s", module->plan->faults[fault - 1]);
    }
    return CLMLC_OK;
}

clmlc_status clm_conclude(clmlc_module *module, cl_int code) {
    size_t runs = module->runs_in_flight;
    if (module->started) cl.ReleaseEvent(module->started);
    module->started = NULL;
    module->runs_in_flight = 0;
    clmlc_status status = code ? clm_check(code, "run the model") : first_fault(module, runs);
    if (status) module->has_run = false;
    module->status_is_clear = !status;
    return status;
}

clmlc_status clmlc_wait(clmlc_module *module) {
    NEED(module);
    TRY(clm_check_process());
    if (!module->started) return CLMLC_OK;
    return clm_conclude(module, cl.WaitForEvents(1, &module->started));
}

uint32_t clm_real_extent(const clmlc_module *module, const clm_tensor *output, size_t axis) {
    uint32_t capacity = output->facts.shape[axis];
    for (size_t i = 0; i < output->varying_axes.count; i++)
        if (output->varying_axes.at[i] == axis)
            return MIN(module->last_status[output->first_length + i], capacity);
    return capacity;
}

size_t clm_real_bytes(const clmlc_module *module, const clm_tensor *output) {
    size_t bytes = output->facts.bytes;
    for (size_t i = 0; bytes && i < output->varying_axes.count; i++) {
        size_t axis = output->varying_axes.at[i];
        bytes = bytes / output->facts.shape[axis] * clm_real_extent(module, output, axis);
    }
    return bytes;
}

void clm_copy_real(const clmlc_module *module, const clm_tensor *output, const unsigned char *whole,
                   unsigned char *real) {
    const uint32_t *shape = output->facts.shape;
    size_t bytes = clm_real_bytes(module, output);
    if (!bytes) return;
    /* From the last axis that varies on, what is real is in one piece. */
    size_t last = output->varying_axes.at[output->varying_axes.count - 1];
    size_t stride = output->facts.bytes;
    for (size_t axis = 0; axis < last; axis++) stride /= shape[axis];
    size_t piece = stride / shape[last] * clm_real_extent(module, output, last);
    for (size_t row = 0; row < bytes / piece; row++) {
        size_t offset = 0;
        for (size_t axis = last, rest = row, step = stride; axis--; step *= shape[axis]) {
            size_t extent = clm_real_extent(module, output, axis);
            offset += rest % extent * step;
            rest /= extent;
        }
        memcpy(real + row * piece, whole + offset, piece);
    }
}
