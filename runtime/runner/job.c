#define _DEFAULT_SOURCE
#include <stdlib.h>
#include <time.h>

#include "runner.h"

/* As in clmlc/runtime/timing.py. */
enum { WARM_UP_MS = 200, TIMED_MS = 1000, FEWEST_RUNS = 3, MOST_RUNS_IN_TIME = 1 << 20 };

const clm_tensor *job_output(const job *self, size_t index) {
    return &self->module->plan->tensors[self->module->outputs[index].tensor];
}

size_t job_output_bytes(const job *self, size_t index) {
    return clm_real_bytes(self->module, job_output(self, index));
}

clmlc_status job_open(job *self, clmlc_module *module, const char *name) {
    const clmlc_model *model = module->shared->model;
    TRY(clmlc_module_entry(module, name ? name : clmlc_model_entry(model, 0)->name, &self->module));
    self->entry = clmlc_model_entry(model, (size_t)(self->module - module->shared->entries));
    self->input_count = self->entry->input_count;
    self->output_count = self->entry->output_count;
    self->inputs = calloc(self->input_count + 1, sizeof *self->inputs);
    self->outputs = calloc(self->output_count + 1, sizeof *self->outputs);
    if (!self->inputs || !self->outputs) return clm_out_of_memory();
    for (size_t i = 0; i < self->output_count; i++)
        if (!(self->outputs[i] = malloc(MAX(job_output(self, i)->facts.bytes, 1))))
            return clm_out_of_memory();
    return CLMLC_OK;
}

void job_release(job *self) {
    for (size_t i = 0; self->outputs && i < self->output_count; i++) free(self->outputs[i]);
    free(self->outputs);
    free(self->inputs);
    free(self->saved_state);
    *self = (job){0};
}

clmlc_status job_set_inputs(job *self) {
    for (size_t i = 0; i < self->input_count; i++)
        TRY(clmlc_set_input(self->module, i, self->inputs[i].data, self->inputs[i].size));
    return CLMLC_OK;
}

clmlc_status job_get_outputs(job *self) {
    for (size_t i = 0; i < self->output_count; i++)
        TRY(clmlc_get_output(self->module, i, self->outputs[i], job_output_bytes(self, i)));
    return CLMLC_OK;
}

clmlc_status job_run(job *self) {
    TRY(job_set_inputs(self));
    TRY(clmlc_run(self->module));
    link_note_work();
    return job_get_outputs(self);
}

static const clm_tensor *written_state(const job *self, size_t position) {
    const clm_plan *plan = self->module->plan;
    const clm_tensor *tensor = &plan->tensors[plan->state.at[position]];
    return tensor->is_written ? tensor : NULL;
}

static clmlc_status copy_state(job *self, bool to_device) {
    unsigned char *next = self->saved_state;
    for (size_t i = 0; next && i < self->module->plan->state.count; i++) {
        const clm_tensor *tensor = written_state(self, i);
        if (!tensor) continue;
        TRY(to_device ? clmlc_set_state(self->module, tensor->state, next, tensor->facts.bytes)
                      : clmlc_get_state(self->module, tensor->state, next, tensor->facts.bytes));
        next += tensor->facts.bytes;
    }
    return CLMLC_OK;
}

clmlc_status job_save_state(job *self) {
    size_t bytes = 1;
    for (size_t i = 0; i < self->module->plan->state.count; i++)
        bytes += written_state(self, i) ? written_state(self, i)->facts.bytes : 0;
    if (!(self->saved_state = malloc(bytes))) return clm_out_of_memory();
    return copy_state(self, false);
}

void job_forget_state(job *self) {
    free(self->saved_state);
    self->saved_state = NULL;
}

clmlc_status job_rewind(job *self, clmlc_status status) {
    TRY(copy_state(self, true));
    return status;
}

clmlc_status job_profile(job *self, const clmlc_step_time **rows, size_t *count) {
    TRY(job_set_inputs(self));
    return job_rewind(self, clmlc_profile(self->module, rows, count));
}

double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

clmlc_status job_time(job *self, uint32_t runs, timing *result) {
    TRY(job_rewind(self, job_run(self)));
    for (double warm = now_ms() + WARM_UP_MS; !runs && now_ms() < warm;)
        TRY(job_rewind(self, job_run(self)));
    uint32_t most = runs ? runs : MOST_RUNS_IN_TIME, count = 0;
    double *samples = calloc(most, sizeof *samples), deadline = now_ms() + TIMED_MS;
    if (!samples) return clm_out_of_memory();
    clmlc_status status = CLMLC_OK;
    while (!status && count < most && (runs || count < FEWEST_RUNS || now_ms() < deadline)) {
        double start = now_ms();
        status = job_run(self);
        samples[count++] = now_ms() - start;
        status = job_rewind(self, status);
    }
    qsort(samples, count, sizeof *samples, ascending);
    double median = (samples[(count - 1) / 2] + samples[count / 2]) / 2;
    *result = (timing){count, median, samples[0], samples[count - 1]};
    free(samples);
    return status;
}
