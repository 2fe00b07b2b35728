/* A model on a device. Each release function accepts what a failed load left behind. */
#ifndef CLM_MODULE_H
#define CLM_MODULE_H

#include "clmlc_backend.h"
#include "plan.h"
#include "workspace.h"

/* Each run that nobody has waited for keeps its own status, so that no failure is lost. */
enum { CLM_MOST_RUNS_IN_FLIGHT = 64 };
/* What a library says, or why it is not used. */
enum { CLM_CAUSE_BYTES = CLMLC_BACKEND_MESSAGE + CLM_REASON_BYTES };

typedef struct clm_kernel {
    const clm_launch *launch;
    cl_kernel handle;
    size_t global_size[3], local_size[3];
    struct _cl_recording_qcom *recording; /* Of `recorded_steps` steps, from this one on. */
    size_t recorded_steps;
} clm_kernel;

/* Why a run failed. All is zero if it did not. */
typedef struct clm_failure {
    cl_int code;
    const clm_tensor *bad_input; /* It is connected to an output that had no value. */
    const clm_tensor *lost_state;
    uint32_t fault;
} clm_failure;

/* How one run of a connected entry ends. It may outlive the module. */
typedef struct clm_outcome {
    long references;
    long is_reported;             /* By its own entry, or by one that it fed. */
    struct clm_shared *in_flight; /* Its module, until it has landed. */
    clmlc_model *model;           /* A reference, for the plan's messages. */
    const clm_plan *plan;
    clm_failure failure;
    struct clm_outcome *origin; /* For a bad input: the run that failed first, if there was one. */
    /* By input, the runs that it reads. Once landed, those that failed; once reported, none. */
    struct clm_outcome *sources[];
} clm_outcome;

/* What an output shares with the inputs that it feeds. */
typedef struct clm_link {
    long references;
    clm_outcome *last; /* The run that wrote it last, or NULL if it has no value. */
} clm_link;

/* An input or an output. */
typedef struct clm_port {
    uint32_t tensor;
    size_t bytes;
    cl_mem own, bound;     /* It holds a reference to each. */
    unsigned char *staged; /* Its place in pinned memory; NULL if it is large or empty. */
    void *lent;            /* The caller's memory, in its place during clmlc_run_with. */
    size_t given;          /* The bytes that an input has. Only one that varies has fewer. */
    size_t sent;           /* Those that the device knows it to have; SIZE_MAX if none. */
    size_t reach;          /* From here on, `own` is known to hold zeros. */
    clm_link *link;        /* A connected input is also bound, to that output's `own`. */
    bool is_input, has_value;
    bool is_staged; /* The pinned copy is the current one. */
} clm_port;

typedef struct clm_library {
    clmlc_backend *backend;
    clmlc_backend *(*load)(uint32_t, const clmlc_host *, const clmlc_region *, uint32_t, char *);
    int (*enqueue)(clmlc_backend *, uint32_t, void *, void *const *, void **, char *);
    const char *(*describe)(const clmlc_backend *, const char **);
    int (*release)(clmlc_backend *, char *);
} clm_library;

typedef struct clm_recorder {
    cl_command_queue queue; /* NULL unless the module replays recordings. */
    bool is_stale;
    size_t most_launches;
    struct _cl_recording_qcom *(CL_CALL *begin)(cl_command_queue, cl_int *);
    cl_int(CL_CALL *end)(struct _cl_recording_qcom *);
    cl_int(CL_CALL *release)(struct _cl_recording_qcom *);
    cl_int(CL_CALL *replay)(cl_command_queue, struct _cl_recording_qcom *, size_t, const void *,
                            size_t, const void *, size_t, const void *, size_t, const void *,
                            CL_EVENTS);
} clm_recorder;

/* All of an entry that changes after the load. */
typedef struct clm_live {
    cl_mem fence;
    cl_event started; /* Ends the last of its runs in flight, if clmlc_start made that. */
    const uint32_t *last_status;
    size_t runs_in_flight;
    clm_failure failure; /* The first that has not been reported. */
    clm_outcome *origin; /* That one's. */
    /* The last run that has failed since, if it was connected. Reporting that reports them all. */
    clm_outcome *last_failed;
    uint32_t flush_interval;
    bool has_run;
    bool status_is_clear; /* The last run is known to have left no fault on the device. */
    clm_recorder recorder;
    clmlc_step_time *rows;
} clm_live;

/* An entry. Its fields are fixed by the load, so a copy is the same entry. */
struct clmlc_module {
    clmlc_workspace *workspace;
    struct clm_shared *shared;
    clm_live *live;
    const clm_plan *plan; /* The entry's plan, or its fallback. */
    cl_mem arena, *regions, *objects;
    clm_kernel *kernels; /* One for each step; unused for an external one. */
    clm_port *inputs, *outputs;
    cl_mem pinned;
    unsigned char *staging;
    uint32_t *statuses; /* In pinned memory, for each place in `flights`. */
    size_t row_count;   /* Of a profile. */
};

typedef struct clm_held_state {
    cl_mem buffer;
    unsigned char *initial; /* NULL for zeros. A reset must not depend on the file. */
    bool is_lost;
} clm_held_state;

/* What the entries of one load have in common. */
typedef struct clm_shared {
    /* What the load gives: a copy of the first entry, so that no entry can release the rest. */
    clmlc_module owner;
    long references; /* The caller's, and one for each generator. */
    clmlc_workspace *workspace;
    clmlc_model *model;
    clm_variant variant;
    clmlc_module *entries;
    clm_live *lives;
    clm_held_state *state;
    /* A ring of the runs that nobody has waited for, in the order of the queue. */
    const clmlc_module *flights[CLM_MOST_RUNS_IN_FLIGHT];
    clm_outcome *outcomes[CLM_MOST_RUNS_IN_FLIGHT]; /* NULL for a run with no connection. */
    size_t first_flight, flight_count;
    uint64_t changes; /* Grows with whatever may change the state. */
    bool poisons;
    clm_library libraries[CLM_MOST_BACKENDS]; /* For the model's backends; all loaded, or none. */
    void **borders;                           /* Room for those of any step. */
    char description[256], warning[CLM_CAUSE_BYTES + 256];
} clm_shared;

static inline size_t clm_port_count(const clmlc_module *module) {
    return module->plan->inputs.count + module->plan->outputs.count;
}

/* module.c. Gives up a reference. */
void clm_drop_module(clm_shared *shared);

/* memory.c. Allocating uploads the constants, and marks the sections that it `was_read`. */
clmlc_status clm_allocate_tensors(clm_shared *shared, bool *was_read);
void clm_release_tensors(clm_shared *shared);
clmlc_status clm_poison(clmlc_module *module, cl_command_queue queue);

/* kernels.c. Checking takes the device's limits; a built kernel's may be lower. */
clmlc_status clm_check_work_groups(const clm_plan *plan, const clm_device *device);
clmlc_status clm_build_kernels(clm_shared *shared);
void clm_release_kernels(clmlc_module *module);
clmlc_status clm_bind_tensor(clmlc_module *module, uint32_t tensor, cl_mem buffer);
clmlc_status clm_launch_kernel(const clm_kernel *kernel, cl_command_queue queue, cl_event *event);

/* transfers.c */
clmlc_status clm_create_ports(clmlc_module *module);
void clm_release_ports(clmlc_module *module);
clmlc_status clm_find_port(clmlc_module *module, bool is_input, size_t index, clm_port **port);
/* Makes kernels use `buffer`, or with NULL the port's own. */
clmlc_status clm_attach(clmlc_module *module, clm_port *port, cl_mem buffer);
/* Whether what it was given goes through pinned memory. */
bool clm_stages_input(const clmlc_module *module, const clm_port *port);
clmlc_status clm_check_inputs(const clmlc_module *module);
/* Whether the port takes or gives these bytes. An output that varies needs room for the most. */
clmlc_status clm_check_span(clmlc_module *module, bool is_input, const clmlc_span *span);
clmlc_status clm_write_input(const clmlc_module *module, const clm_port *port, const void *data,
                             cl_command_queue queue, bool blocks, cl_event *event);
clmlc_status clm_upload(clmlc_module *module, cl_command_queue queue);
/* `end`, if not NULL, gets an event that completes after all that is on the queue, or NULL. */
clmlc_status clm_download(clmlc_module *module, cl_command_queue queue, cl_event *end);
/* Where the next run leaves a first output of a few bytes: apart from that of the run before it. */
const void *clm_alternate_output(clmlc_module *module);

/* lengths.c. For an input that varies, before it is written. */
clmlc_status clm_send_length(const clmlc_module *module, clm_port *port, cl_command_queue queue);

/* status.c. Clearing and fetching are for the run that is being enqueued. */
size_t clm_status_bytes(const clm_plan *plan);
clmlc_status clm_clear_status(clmlc_module *module, cl_command_queue queue);
clmlc_status clm_fetch_status(clmlc_module *module, cl_command_queue queue, cl_event *event);
/* Of the run that has ended at this place in `flights`: 0, or a fault counted from 1. */
uint32_t clm_fault(const clmlc_module *module, size_t flight);
/* These three are about the last run, which has succeeded. Copying is for an output that varies. */
uint32_t clm_real_extent(const clmlc_module *module, const clm_tensor *output, size_t axis);
size_t clm_real_bytes(const clmlc_module *module, const clm_tensor *output);
void clm_copy_real(const clmlc_module *module, const clm_tensor *output, const unsigned char *whole,
                   unsigned char *real);

/* outcomes.c */
clmlc_status clm_create_outcome(const clmlc_module *module, clm_outcome **out);
/* Gives up the reference in `place`, and takes one to `next`. Either may be NULL. */
void clm_replace(clm_outcome **place, clm_outcome *next);
/* Also the failed runs that fed it. */
void clm_mark_reported(clm_outcome *outcome);
bool clm_is_connected(const clm_port *port);
bool clm_has_connections(const clmlc_module *module);
void clm_unlink(clm_port *port);

/* runs.c */
/* Makes room for one more run. Fails, and changes no state, if the entry must not run. */
clmlc_status clm_admit(clmlc_module *module);
/* Counts a run as in flight, once all of it is on the queue. It takes over the reference to
 * `outcome`, which is NULL unless the entry has connections. */
void clm_take_off(const clmlc_module *module, clm_outcome *outcome);
/* Ends a run that `status` has cut short, and returns that. */
clmlc_status clm_abandon(const clmlc_module *module, cl_command_queue queue, clmlc_status status);
/* Ends the runs in flight up to this entry's last, given the result of waiting for that. Reports
 * this entry's first failure. Other entries keep theirs. */
clmlc_status clm_conclude(clmlc_module *module, cl_int code);
/* The same for all runs but the last on the queue, which the caller knows to have ended well. */
clmlc_status clm_conclude_all_but_last(clmlc_module *module);
/* Waits for the runs of all entries, and reports this entry's first failure. */
clmlc_status clm_wait_for_all(clmlc_module *module);
/* For a release: ends all runs, given the result of waiting for them, and reports nothing. */
void clm_end_runs(clm_shared *shared, cl_int code);
clmlc_status clm_state_is_lost(const char *name);

/* state.c. Loading gives the buffers their initial values. */
clmlc_status clm_load_state(clm_shared *shared, bool *was_read);
void clm_release_state(clm_shared *shared);

/* loaders.c. Loading falls back if a library cannot be used. */
clmlc_status clm_load_libraries(clm_shared *shared);
/* Releases the libraries, turns `shared->variant` to the fallbacks, and leaves a warning. */
clmlc_status clm_fall_back(clm_shared *shared, const char *backend, const char *cause);
/* Neither text is NULL. */
const char *clm_describe(const clm_library *library, const char **settings);
void clm_release_libraries(clm_shared *shared);
/* On `shared->borders`. */
clmlc_status clm_enqueue_region(const clm_shared *shared, const clm_step *step,
                                cl_command_queue queue, cl_event *events);

/* verdicts.c. One is empty if the regions agree with our own kernels, and else says how not. */
/* False if the checks have to run. `path` is where their verdict is kept, or empty. */
bool clm_known_verdict(const clm_shared *shared, char path[CLM_PATH_BYTES],
                       char verdict[CLM_CAUSE_BYTES]);
void clm_keep_verdict(const char *path, const char *verdict);

/* checks.c. `checks` has the tensors and kernels of CLM_CHECKS. */
clmlc_status clm_judge(const clm_shared *shared, const clm_shared *checks,
                       char verdict[CLM_CAUSE_BYTES]);

/* recording.c */
void clm_record(clmlc_module *module);
void clm_stop_recording(clmlc_module *module);
clmlc_status clm_replay(const clmlc_module *module, const clm_kernel *first);

/* enqueue.c. `events` is NULL, or has room for one for each row of a profile. */
clmlc_status clm_enqueue_run(clmlc_module *module, cl_command_queue queue, cl_event *events);
/* Also flushes, and gives an event for the run's end. Or waits for it, and leaves `end` alone. */
clmlc_status clm_start_run(clmlc_module *module, cl_event *end);

/* profile.c */
bool clm_profiling_requested(void);
void clm_print_profile(const clmlc_module *module, void (*print_line)(const char *));

#endif
