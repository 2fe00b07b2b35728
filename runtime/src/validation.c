/* Checks that a plan is consistent, before the runtime acts on its numbers. */
#include <stdlib.h>
#include <string.h>

#include "plan.h"
#include "reader.h"

#define MOST_ELEMENTS ((uint64_t)INT32_MAX)
/* Far beyond any device, and far from overflowing a sum. */
#define MOST_OFFSET (UINT64_C(1) << 48)

/* Of CLML's slots, for an estimate of their memory. */
#define TRACKED_SLOTS 256u

#define REQUIRE(condition, kind, name, fault)                                                      \
    do {                                                                                           \
        if (!(condition)) return inconsistent(kind, name, fault);                                  \
    } while (0)
#define TENSOR(condition, fault) REQUIRE(condition, "tensor", tensor->facts.name, fault)
#define STEP(condition, fault) REQUIRE(condition, "step", step->name, fault)
#define PLAN(condition, fault) REQUIRE(condition, NULL, NULL, fault)

static clmlc_status inconsistent(const char *kind, const char *name, const char *fault) {
    clm_fail(CLMLC_ERROR_ARTIFACT, "The plan is inconsistent: ");
    if (kind) clm_explain("%s '%.200s' ", kind, name);
    clm_explain("%s. Compile the model again.", fault);
    return CLMLC_ERROR_ARTIFACT;
}

/* 0 for an unknown dtype. */
static uint64_t item_size(const char *dtype) {
    static const struct {
        char name[8];
        unsigned char bytes;
    } types[] = {{"float32", 4}, {"float16", 2}, {"int8", 1},  {"int16", 2},
                 {"int32", 4},   {"int64", 8},   {"uint8", 1}, {"uint16", 2},
                 {"uint32", 4},  {"uint64", 8},  {"bool", 1}};
    for (size_t i = 0; i < COUNT(types); i++)
        if (!strcmp(dtype, types[i].name)) return types[i].bytes;
    return 0;
}

/* Saturates just above MOST_ELEMENTS. */
static uint64_t product(const uint32_t *extents, size_t count) {
    uint64_t total = 1;
    for (size_t i = 0; i < count; i++) total = MIN(total * extents[i], MOST_ELEMENTS + 1);
    return total;
}

static clmlc_status check_tensor(clm_tensor *tensor) {
    uint64_t item = item_size(tensor->storage);
    uint64_t logical = product(tensor->facts.shape, tensor->facts.rank);
    TENSOR(item && item_size(tensor->facts.dtype), "has an unknown dtype");
    tensor->is_image = !strcmp(tensor->scope, "global.texture") ||
                       !strcmp(tensor->scope, "global.texture-nhwc") ||
                       !strcmp(tensor->scope, "global.texture-weight");
    TENSOR(tensor->is_image || !strcmp(tensor->scope, "global"), "has an unknown scope");
    tensor->arena_bytes = tensor->bytes = tensor->elements * item;
    tensor->facts.bytes = (size_t)tensor->bytes;
    TENSOR(logical <= tensor->elements && tensor->elements <= MOST_ELEMENTS &&
               tensor->facts.bytes == tensor->bytes,
           "has a wrong size");
    TENSOR(tensor->offset % CLM_ARENA_ALIGNMENT == 0, "is not aligned");
    TENSOR(tensor->offset < MOST_OFFSET, "lies beyond any memory");
    if (tensor->is_image) {
        uint32_t sides[] = {tensor->width, tensor->height, 4};
        TENSOR(!strncmp(tensor->storage, "float", 5), "is not a float image");
        TENSOR(tensor->elements && product(sides, 3) == tensor->elements, "has wrong sides");
        tensor->row_pitch = clm_round_up(tensor->width, CLM_PITCH_ALIGNMENT) * 4 * item;
        tensor->arena_bytes = tensor->row_pitch * tensor->height;
    }
    if (tensor->role == CLM_INPUT || tensor->role == CLM_OUTPUT || tensor->role == CLM_STATUS)
        TENSOR(!strcmp(tensor->storage, tensor->facts.dtype) && tensor->elements == logical &&
                   !tensor->is_image,
               "is not a dense buffer");
    const uint32_t *axes = tensor->varying_axes.at;
    for (size_t i = 0; i < tensor->varying_axes.count; i++)
        TENSOR(tensor->role == CLM_OUTPUT && axes[i] < tensor->facts.rank &&
                   (!i || axes[i - 1] < axes[i]),
               "varies where it may not");
    if (tensor->role == CLM_CONSTANT)
        TENSOR(tensor->data.size == tensor->bytes, "has the wrong amount of data");
    return CLMLC_OK;
}

/* Within a slot the largest tensor comes first, and of equals the last. */
static int by_slot_and_size(const void *left, const void *right) {
    const clm_tensor *a = *(clm_tensor *const *)left, *b = *(clm_tensor *const *)right;
    if (a->slot != b->slot) return a->slot < b->slot ? -1 : 1;
    if (a->bytes != b->bytes) return a->bytes > b->bytes ? -1 : 1;
    return (a < b) - (a > b);
}

static clmlc_status check_memory(clm_plan *plan, clm_tensor **temporaries) {
    size_t count = 0;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        clm_tensor *tensor = &plan->tensors[i];
        TRY(check_tensor(tensor));
        if (clm_is_temporary(tensor))
            temporaries[count++] = tensor;
        else
            plan->fixed_bytes += tensor->bytes;
    }
    qsort(temporaries, count, sizeof *temporaries, by_slot_and_size);
    const clm_tensor *largest = NULL;
    for (size_t i = 0; i < count; i++) {
        clm_tensor *tensor = temporaries[i];
        if (!largest || largest->slot != tensor->slot) {
            largest = tensor;
            plan->pool_bytes += tensor->bytes;
        }
        bool fits_image = !strcmp(tensor->storage, largest->storage) &&
                          tensor->width <= largest->width && tensor->height <= largest->height;
        TENSOR(tensor->is_image == largest->is_image && (!tensor->is_image || fits_image),
               "does not fit its slot");
        tensor->largest_of_slot = (size_t)(largest - plan->tensors);
        plan->has_temporary_images |= tensor->is_image;
        plan->arena_bytes = MAX(plan->arena_bytes, tensor->offset + tensor->arena_bytes);
    }
    return CLMLC_OK;
}

typedef struct marks {
    bool listed, written;
    const clm_step *declared_by;
} marks;

static bool lists_each_once(const clm_plan *plan, clm_numbers list, clm_role role, marks *seen) {
    size_t expected = 0;
    for (size_t i = 0; i < plan->tensor_count; i++) expected += plan->tensors[i].role == role;
    for (size_t i = 0; i < list.count; i++) {
        uint32_t index = list.at[i];
        if (index >= plan->tensor_count || plan->tensors[index].role != role || seen[index].listed)
            return false;
        seen[index].listed = true;
    }
    return list.count == expected;
}

static bool is_given(const clm_tensor *tensor) {
    return tensor->role == CLM_INPUT || tensor->role == CLM_CONSTANT;
}

static bool is_ready(const clm_plan *plan, const marks *seen, uint32_t index) {
    if (index >= plan->tensor_count) return false;
    return seen[index].written || is_given(&plan->tensors[index]) || !plan->tensors[index].elements;
}

static clmlc_status check_launch(clm_plan *plan, const clm_step *step, const clm_launch *launch,
                                 const marks *seen) {
    plan->reports |= launch->numbers.count > 0;
    STEP(launch->source.size, "has no source");
    for (size_t i = 0; i < launch->arguments.count; i++) {
        uint32_t index = launch->arguments.at[i];
        STEP(index < plan->tensor_count &&
                 (seen[index].declared_by == step || plan->tensors[index].role == CLM_STATUS),
             "has an undeclared argument");
    }
    size_t axes = launch->global_size.count;
    STEP(axes >= 1 && axes <= 3 && launch->local_size.count == axes, "has a bad grid");
    for (size_t axis = 0; axis < axes; axis++) {
        uint32_t total = launch->global_size.at[axis], local = launch->local_size.at[axis];
        STEP(local && local <= total && total <= MOST_ELEMENTS && total % local == 0,
             "has bad work sizes");
    }
    return CLMLC_OK;
}

/* The shim checks the calls. It cannot know the borders, or the labels, which size the events. */
static clmlc_status check_program(clm_plan *plan, const clm_step *step, uint64_t *slots) {
    enum { SLOT, CONSTANT, BORDER, TENSOR_BYTES = 40 };
    uint64_t borders = 0;
    clm_reader in = {step->program, NULL};
    clm_bytes magic = clm_take(&in, 4);
    STEP(magic.size && !memcmp(magic.data, "CLML", 4), "has no CLML program");
    for (uint32_t left = clm_count(&in, TENSOR_BYTES); left; left--) {
        uint32_t words[TENSOR_BYTES / 4];
        for (size_t i = 0; i < COUNT(words); i++) words[i] = clm_u32(&in);
        uint32_t home = words[0], place = words[1], is_half = words[2];
        uint64_t bytes = product(words + 4, 4) * (is_half ? 2 : 4);
        STEP(home != CONSTANT || place + bytes <= step->program.size,
             "has a constant past its end");
        if (home == CONSTANT) plan->clml_bytes += bytes;
        if (home == SLOT) slots[place % TRACKED_SLOTS] = MAX(slots[place % TRACKED_SLOTS], bytes);
        if (home != BORDER) continue;
        borders = MAX(borders, (uint64_t)place + 1);
        size_t reads = step->reads.count;
        STEP(place < reads + step->writes.count, "does not fit its borders");
        const clm_tensor *border =
            &plan->tensors[place < reads ? step->reads.at[place] : step->writes.at[place - reads]];
        STEP(!border->is_image && border->bytes == bytes &&
                 !strcmp(border->storage, is_half ? "float16" : "float32"),
             "does not fit its borders");
    }
    STEP(borders == step->reads.count + step->writes.count, "does not fit its borders");
    STEP(clm_u32(&in) == step->label_count && !in.fault, "has not one label for each call");
    plan->clml_steps++;
    return CLMLC_OK;
}

static clmlc_status check_steps(clm_plan *plan, marks *seen) {
    uint64_t clml_slots[TRACKED_SLOTS] = {0};
    PLAN(lists_each_once(plan, plan->inputs, CLM_INPUT, seen),
         "the list of inputs does not match the tensors");
    PLAN(lists_each_once(plan, plan->outputs, CLM_OUTPUT, seen),
         "the list of outputs does not match the tensors");
    for (size_t s = 0; s < plan->step_count; s++) {
        const clm_step *step = &plan->steps[s];
        for (size_t i = 0; i < step->reads.count; i++) {
            STEP(is_ready(plan, seen, step->reads.at[i]), "reads a tensor that nothing wrote");
            seen[step->reads.at[i]].declared_by = step;
        }
        STEP(step->writes.count, "writes nothing");
        for (size_t i = 0; i < step->writes.count; i++) {
            uint32_t index = step->writes.at[i];
            STEP(index < plan->tensor_count && !is_given(&plan->tensors[index]),
                 "writes where it may not");
            seen[index].written = true;
            seen[index].declared_by = step;
        }
        if (step->is_clml) TRY(check_program(plan, step, clml_slots));
        STEP(step->is_clml || step->launch_count, "has no kernel");
        for (size_t i = 0; i < step->launch_count; i++)
            TRY(check_launch(plan, step, &step->launches[i], seen));
    }
    for (size_t i = 0; i < TRACKED_SLOTS; i++) plan->clml_bytes += clml_slots[i];
    for (size_t i = 0; i < plan->outputs.count; i++)
        PLAN(is_ready(plan, seen, plan->outputs.at[i]), "an output is never written");
    return CLMLC_OK;
}

static clmlc_status check_status(clm_plan *plan, const marks *seen) {
    size_t words = 1, found = 0;
    for (size_t i = 0; i < plan->outputs.count; i++) {
        clm_tensor *output = &plan->tensors[plan->outputs.at[i]];
        output->first_length = words;
        words += output->varying_axes.count;
    }
    for (size_t i = 0; i < plan->tensor_count; i++) {
        if (plan->tensors[i].role != CLM_STATUS) continue;
        PLAN(seen[i].written || (plan->reports && words == 1), "its status is never written");
        plan->status = &plan->tensors[i];
        found++;
    }
    PLAN(found == (plan->fault_count || words > 1) &&
             (!found || (plan->status->elements == words + plan->reports &&
                         !strcmp(plan->status->storage, "int32"))),
         "its status does not fit its faults and lengths");
    return CLMLC_OK;
}

static bool same_tensors(const clm_plan *plan, clm_numbers ours, clm_numbers theirs) {
    if (ours.count != theirs.count) return false;
    for (size_t i = 0; i < ours.count; i++) {
        const clmlc_tensor *a = &plan->tensors[ours.at[i]].facts;
        const clmlc_tensor *b = &plan->fallback->tensors[theirs.at[i]].facts;
        if (strcmp(a->name, b->name) || strcmp(a->dtype, b->dtype) || a->rank != b->rank ||
            a->varies != b->varies ||
            (a->rank && memcmp(a->shape, b->shape, a->rank * sizeof *a->shape)))
            return false;
    }
    return true;
}

clmlc_status clm_validate(clm_plan *plan) {
    clm_tensor **temporaries = calloc(plan->tensor_count + 1, sizeof *temporaries);
    marks *seen = calloc(plan->tensor_count + 1, sizeof *seen);
    clmlc_status status =
        temporaries && seen ? check_memory(plan, temporaries) : clm_out_of_memory();
    if (!status) status = check_steps(plan, seen);
    if (!status) status = check_status(plan, seen);
    free(temporaries);
    free(seen);
    TRY(status);
    if (!plan->fallback) return CLMLC_OK;
    TRY(clm_validate(plan->fallback));
    PLAN(!plan->fallback->clml_steps, "its fallback has CLML steps");
    PLAN(same_tensors(plan, plan->inputs, plan->fallback->inputs) &&
             same_tensors(plan, plan->outputs, plan->fallback->outputs),
         "its fallback is another model");
    return CLMLC_OK;
}
