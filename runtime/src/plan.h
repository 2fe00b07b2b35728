/* A .clmlc file in memory. docs/file-format.md specifies it. Weights and CLML programs stay in the
 * file, and only loading a module may read them. All else is the model's own copy. */
#ifndef CLM_PLAN_H
#define CLM_PLAN_H

#include "error.h"
#include "system.h"

enum { CLM_ARENA_ALIGNMENT = 1024, CLM_PITCH_ALIGNMENT = 64 };

typedef enum clm_role {
    CLM_INPUT,
    CLM_OUTPUT,
    CLM_CONSTANT,
    CLM_ACTIVATION,
    CLM_SCRATCH,
    CLM_STATUS
} clm_role;

typedef struct clm_numbers {
    const uint32_t *at;
    size_t count;
} clm_numbers;

typedef struct clm_tensor {
    clmlc_tensor facts;
    clm_role role;
    const char *storage, *scope;
    uint32_t elements, width, height, slot;
    uint64_t offset;
    clm_numbers varying_axes;
    clm_bytes data;
    /* Validation derives the rest. */
    bool is_image;
    uint64_t bytes, row_pitch, arena_bytes;
    size_t largest_of_slot;
    size_t first_length; /* The word of the status that has the length of its first varying axis. */
} clm_tensor;

typedef struct clm_launch {
    const char *kernel;
    clm_bytes source;
    clm_numbers arguments, numbers, global_size, local_size;
    bool cooperative;
} clm_launch;

typedef struct clm_step {
    const char *name;
    clm_numbers reads, writes;
    clm_launch *launches;
    size_t launch_count;
    bool is_clml;
    clm_bytes program;
    const char **labels;
    size_t label_count;
} clm_step;

typedef struct clm_plan {
    clm_tensor *tensors;
    size_t tensor_count;
    clm_numbers inputs, outputs;
    clm_step *steps;
    size_t step_count;
    const char **faults;
    size_t fault_count;
    struct clm_plan *fallback;
    /* Validation derives the rest. */
    const clm_tensor *status; /* NULL if no run can fail and no output varies. */
    bool reports; /* Kernels write their own faults to the last word of the status. */
    uint64_t arena_bytes, pool_bytes, fixed_bytes;
    bool has_temporary_images;
    long arena_was_refused; /* At the last load; atomic. It only informs the peak memory. */
    size_t clml_steps;
    uint64_t clml_bytes; /* What the shim allocates, if the driver's layouts were dense. */
} clm_plan;

struct clmlc_model {
    clm_plan plan;
    long references;     /* The caller's, and one for each module. */
    clm_mapping mapping; /* Empty if the bytes are the caller's. */
    uint32_t checksum;
    const char *name;
    union clm_block *blocks;
};

/* Gives up a module's reference. */
void clm_drop_model(clmlc_model *model);
/* Fails if the mapped file is shorter than it was, or with `reads_all`, differs in any way. */
clmlc_status clm_check_file(const clmlc_model *model, bool reads_all);

static inline bool clm_is_temporary(const clm_tensor *tensor) {
    return tensor->role == CLM_ACTIVATION || tensor->role == CLM_SCRATCH;
}

static inline uint64_t clm_round_up(uint64_t value, uint64_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

/* After this, every index and size in the plan is safe to act on. */
clmlc_status clm_validate(clm_plan *plan);

#endif
