/* clmlc-runner: runs, times and profiles models on the device, by hand or for `clmlc --device`. */
#ifndef CLM_RUNNER_H
#define CLM_RUNNER_H

#include "../src/module.h"
#include "../src/reader.h"
#include "transfer.h"

/* An entry of a module, and arrays on the host for its inputs and outputs. */
typedef struct job {
    clmlc_module *module;
    const clmlc_entry *entry;
    size_t input_count, output_count;
    clm_bytes *inputs; /* The job does not own their bytes. */
    unsigned char **outputs;
    unsigned char *saved_state; /* All that the entry writes, or NULL. */
} job;

typedef struct timing {
    uint32_t runs;
    double median_ms, min_ms, max_ms;
} timing;

/* Nanoseconds on the device's clock. Both are 0 for what had no event. */
typedef struct span {
    cl_ulong start, end;
} span;

typedef struct timeline {
    double wall_ms, launching_ms;
    size_t count; /* 0 for a run without events; else the inputs, profile rows and outputs. */
    span *spans;
} timeline;

/* job.c. The module outlives its jobs. A NULL name means its first entry. */
clmlc_status job_open(job *self, clmlc_module *module, const char *name);
void job_release(job *self);
const clm_tensor *job_output(const job *self, size_t index);
/* Of the last run's result. */
size_t job_output_bytes(const job *self, size_t index);
clmlc_status job_set_inputs(job *self);
clmlc_status job_get_outputs(job *self);
clmlc_status job_run(job *self);
/* For runs that are only timed. Between these two, job_rewind undoes their changes of state. */
clmlc_status job_save_state(job *self);
void job_forget_state(job *self);
/* Takes the status of the run, and gives it unless rewinding fails. */
clmlc_status job_rewind(job *self, clmlc_status status);
/* These two rewind after each run. */
clmlc_status job_profile(job *self, const clmlc_step_time **rows, size_t *count);
/* From input on the host to output on the host. 0 runs means as many as fit in a second. */
clmlc_status job_time(job *self, uint32_t runs, timing *result);

double now_ms(void);

/* timeline.c. The job has been profiled before, and no input waits to be sent. It rewinds. */
clmlc_status job_timeline(job *self, timeline *result);

/* link.c. Each returns false if the link is broken. */
bool link_open(bool as_text);
/* The caller frees the request, and replies to it. Its data is NULL once the input has ended. */
bool link_receive(clm_bytes *request);
bool link_reply(clmlc_status status, clm_bytes head, clm_bytes tail);
/* Tells the client that a long request is getting somewhere. */
void link_note_work(void);
void link_note_build(void *unused, size_t built, size_t total);

/* serve.c. Returns the exit status. */
int serve(const clmlc_options *options, bool as_text);

#endif
