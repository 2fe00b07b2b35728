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

clmlc_status job_load(job *self, clmlc_workspace *workspace) {
    TRY(clmlc_module_load(workspace, self->model, &self->module));
    while (clmlc_model_input(self->model, self->input_count)) self->input_count++;
    while (clmlc_model_output(self->model, self->output_count)) self->output_count++;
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
    clmlc_module_release(self->module);
    clmlc_model_release(self->model);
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
    link_note_run();
    return job_get_outputs(self);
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
    TRY(job_run(self));
    for (double warm = now_ms() + WARM_UP_MS; !runs && now_ms() < warm;) TRY(job_run(self));
    uint32_t most = runs ? runs : MOST_RUNS_IN_TIME, count = 0;
    double *samples = calloc(most, sizeof *samples), deadline = now_ms() + TIMED_MS;
    if (!samples) return clm_out_of_memory();
    clmlc_status status = CLMLC_OK;
    while (!status && count < most && (runs || count < FEWEST_RUNS || now_ms() < deadline)) {
        double start = now_ms();
        status = job_run(self);
        samples[count++] = now_ms() - start;
    }
    qsort(samples, count, sizeof *samples, ascending);
    double median = (samples[(count - 1) / 2] + samples[count / 2]) / 2;
    *result = (timing){count, median, samples[0], samples[count - 1]};
    free(samples);
    return status;
}
