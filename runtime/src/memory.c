/* An OpenCL object for each tensor of each entry. Temporaries are views of one arena where
 * possible, else pooled objects. Each entry holds a reference to what it shares. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "module.h"

#define SPLIT "Compile with that as the target's -max_allocation, which splits weights."
#define SMALLER "Use a half precision, a smaller input or a larger device."

static uint64_t device_bytes(const clm_memory *memory, bool on_arena) {
    return memory->fixed_bytes + (on_arena ? memory->arena_bytes : memory->pool_bytes) +
           memory->library_bytes;
}

static long *arena_was_refused(const clm_memory *memory) {
    return &((clm_memory *)memory)->arena_was_refused;
}

static bool arena_is_usable(const clm_memory *memory, const clm_device *device) {
    /* Padding can make the arena the larger of the two. */
    uint64_t room = MAX(device->facts.memory_bytes, device_bytes(memory, false));
    /* No library is known to take a piece of a buffer. */
    return memory->arena_bytes && !memory->has_external_steps &&
           memory->arena_bytes <= MIN(device->facts.max_allocation, SIZE_MAX) &&
           device_bytes(memory, true) <= room &&
           clm_allows_arena(device, memory->has_temporary_images);
}

static uint64_t peak_bytes(const clm_memory *memory, const clm_device *device) {
    if (!device) return MAX(device_bytes(memory, true), device_bytes(memory, false));
    bool is_refused = clm_add(arena_was_refused(memory), 0);
    return device_bytes(memory, arena_is_usable(memory, device) && !is_refused);
}

static bool can_fall_back(const clmlc_model *model) {
    for (size_t i = 0; i < model->entry_count; i++)
        if (model->entries[i].plan.fallback) return true;
    return false;
}

uint64_t clmlc_model_peak_memory(const clmlc_model *model, const clmlc_workspace *workspace) {
    if (!model) return 0;
    const clm_device *device = workspace ? &workspace->device : NULL;
    uint64_t most = peak_bytes(&model->memory[CLM_AS_COMPILED], device);
    for (clm_variant other = CLM_FALLBACKS; can_fall_back(model) && other < CLM_VARIANTS; other++)
        most = MAX(most, peak_bytes(&model->memory[other], device));
    return most;
}

static const clm_memory *memory_of(const clm_shared *shared) {
    return &shared->model->memory[shared->variant];
}

static clmlc_status check_object(const clm_tensor *tensor, const clm_device *device) {
    const clmlc_device *facts = &device->facts;
    if (tensor->is_image && MAX(tensor->width, tensor->height) > facts->max_image_side)
        return clm_fail(CLMLC_ERROR_DEVICE,
                        "Tensor '%.200s' is a %" PRIu32 "x%" PRIu32 " image, and %s allows "
                        "%" PRIu64 " texels a side. Compile with target='opencl', or lower "
                        "-texture_spatial_limit.",
                        tensor->facts.name, tensor->width, tensor->height, device->label,
                        facts->max_image_side);
    if (tensor->bytes > facts->max_allocation)
        return clm_fail(CLMLC_ERROR_DEVICE,
                        "Tensor '%.200s' needs %" PRIu64 " bytes, and %s allocates at most "
                        "%" PRIu64 " at once. %s",
                        tensor->facts.name, tensor->bytes, device->label, facts->max_allocation,
                        tensor->role == CLM_CONSTANT ? SPLIT : SMALLER);
    return CLMLC_OK;
}

static clmlc_status check_fit(const clmlc_model *model, clm_variant variant,
                              const clm_device *device, bool on_arena) {
    const clm_memory *memory = &model->memory[variant];
    for (size_t entry = 0; entry < model->entry_count; entry++) {
        const clm_plan *plan = clm_plan_of(model, entry, variant);
        for (size_t i = 0; i < plan->tensor_count; i++)
            TRY(check_object(&plan->tensors[i], device));
        TRY(clm_check_work_groups(plan, device));
    }
    for (size_t i = memory->constant_count; !on_arena && i < memory->object_count; i++)
        TRY(check_object(&memory->objects[i], device));
    if (device_bytes(memory, on_arena) > device->facts.memory_bytes)
        return clm_fail(CLMLC_ERROR_DEVICE,
                        "The model needs %" PRIu64 " bytes, and %s has %" PRIu64 ". " SMALLER,
                        device_bytes(memory, on_arena), device->label, device->facts.memory_bytes);
    return CLMLC_OK;
}

clmlc_status clmlc_model_fits(const clmlc_model *model, const clmlc_workspace *workspace) {
    NEED(model);
    NEED(workspace);
    const clm_device *device = &workspace->device;
    /* Only a load finds out whether it has to fall back. */
    clm_variant last = can_fall_back(model) ? CLM_FALLBACKS : CLM_AS_COMPILED;
    for (clm_variant variant = CLM_AS_COMPILED; variant <= last; variant++)
        TRY(check_fit(model, variant, device, arena_is_usable(&model->memory[variant], device)));
    return CLMLC_OK;
}

/* On `region` if there is one, else with memory of its own. */
static cl_int allocate(cl_context context, const clm_tensor *tensor, cl_mem region,
                       cl_mem *object) {
    cl_ulong flags = tensor->role == CLM_CONSTANT ? CL_MEM_READ_ONLY : CL_MEM_READ_WRITE;
    cl_int code;
    if (tensor->is_image) {
        cl_image_format format = {CL_RGBA, CL_FLOAT};
        if (!strcmp(tensor->storage, "float16")) format.type = CL_HALF_FLOAT;
        if (!strcmp(tensor->storage, "uint32")) format.type = CL_UNSIGNED_INT32;
        cl_image_desc image = {.type = CL_MEM_OBJECT_IMAGE2D,
                               .width = tensor->width,
                               .height = tensor->height,
                               .row_pitch = region ? (size_t)tensor->row_pitch : 0,
                               .buffer = region};
        *object = cl.CreateImage(context, flags, &format, &image, NULL, &code);
    } else if (region) {
        code = cl.RetainMemObject(*object = region);
    } else {
        *object = cl.CreateBuffer(context, flags, MAX(tensor->facts.bytes, 1), NULL, &code);
    }
    return code;
}

static clmlc_status allocate_own(const clm_shared *shared, const clm_tensor *tensor,
                                 cl_mem *object) {
    return clm_check(allocate(shared->workspace->context, tensor, NULL, object),
                     "allocate a tensor");
}

static void release(cl_mem *objects, size_t count) {
    for (size_t i = 0; objects && i < count; i++) {
        if (objects[i]) cl.ReleaseMemObject(objects[i]);
        objects[i] = NULL;
    }
}

static void release_objects(clm_shared *shared) {
    for (size_t i = 0; i < shared->model->entry_count; i++) {
        clmlc_module *entry = &shared->entries[i];
        if (!entry->objects) continue;
        release(entry->objects, entry->plan->tensor_count);
        release(entry->regions, entry->plan->tensor_count);
        release(&entry->arena, 1);
    }
}

static cl_int make_views(clmlc_module *entry, cl_mem arena) {
    cl_int code = cl.RetainMemObject(entry->arena = arena);
    for (size_t i = 0; i < entry->plan->tensor_count && !code; i++) {
        const clm_tensor *tensor = &entry->plan->tensors[i];
        if (!clm_is_temporary(tensor) || !tensor->bytes) continue;
        size_t region[] = {(size_t)tensor->offset, (size_t)tensor->arena_bytes};
        entry->regions[i] = cl.CreateSubBuffer(arena, CL_MEM_READ_WRITE,
                                               CL_BUFFER_CREATE_TYPE_REGION, region, &code);
        if (!code)
            code = allocate(entry->workspace->context, tensor, entry->regions[i],
                            &entry->objects[i]);
    }
    return code;
}

/* Makes the arena and a view for each temporary tensor, or nothing if the driver refuses any. */
static bool try_arena(clm_shared *shared) {
    const clm_memory *memory = memory_of(shared);
    cl_int code;
    cl_mem arena = cl.CreateBuffer(shared->workspace->context, CL_MEM_READ_WRITE,
                                   (size_t)memory->arena_bytes, NULL, &code);
    for (size_t i = 0; i < shared->model->entry_count && !code; i++)
        code = make_views(&shared->entries[i], arena);
    clm_store(arena_was_refused(memory), code != 0);
    if (code) release_objects(shared);
    release(&arena, 1);
    return !code;
}

typedef struct upload {
    cl_command_queue queue;
    const clm_tensor *tensor;
    cl_mem object;
    size_t row_bytes;
} upload;

/* Waits each time, or a driver could keep its own copy of every chunk. */
static clmlc_status write_chunk(void *context, size_t offset, clm_bytes chunk) {
    const upload *to = context;
    size_t origin[3] = {0, offset / to->row_bytes, 0};
    size_t sides[3] = {to->tensor->width, chunk.size / to->row_bytes, 1};
    cl_int code = to->tensor->is_image
                      ? cl.EnqueueWriteImage(to->queue, to->object, true, origin, sides, 0, 0,
                                             chunk.data, 0, NULL, NULL)
                      : cl.EnqueueWriteBuffer(to->queue, to->object, true, offset, chunk.size,
                                              chunk.data, 0, NULL, NULL);
    return clm_check(code ? code : cl.Finish(to->queue), "write the weights");
}

/* On a queue of its own, so that no chunk waits behind the runs of other modules. */
static clmlc_status upload_constants(const clm_shared *shared, cl_mem *objects, bool *was_read) {
    const clmlc_workspace *workspace = shared->workspace;
    const clm_memory *memory = memory_of(shared);
    cl_int code;
    cl_command_queue queue =
        cl.CreateCommandQueue(workspace->context, workspace->device.id, 0, &code);
    TRY(clm_check(code, "make a queue"));
    clmlc_status status = CLMLC_OK;
    for (size_t i = 0; i < memory->constant_count && !status; i++) {
        const clm_tensor *tensor = &memory->objects[i];
        status = allocate_own(shared, tensor, &objects[i]);
        upload to = {queue, tensor, objects[i],
                     tensor->is_image ? tensor->facts.bytes / tensor->height : 1};
        if (!status)
            status = clm_read_blob(shared->model, tensor->data, to.row_bytes, write_chunk, &to);
        was_read[tensor->data.section] = true;
    }
    cl.ReleaseCommandQueue(queue);
    return status;
}

/* `common` has a place for each object of the model's memory. */
static clmlc_status fill_entry(clmlc_module *entry, cl_mem *common) {
    const clm_shared *shared = entry->shared;
    for (size_t i = 0; i < entry->plan->tensor_count; i++) {
        const clm_tensor *tensor = &entry->plan->tensors[i];
        cl_mem *object = &entry->objects[i];
        if (tensor->role == CLM_STATE) {
            cl.RetainMemObject(*object = shared->state[tensor->state].buffer);
        } else if (tensor->role == CLM_CONSTANT || (clm_is_temporary(tensor) && !entry->arena)) {
            size_t place = tensor->object[shared->variant];
            if (!common[place])
                TRY(allocate_own(shared, &memory_of(shared)->objects[place], &common[place]));
            cl.RetainMemObject(*object = common[place]);
        } else if (!*object) {
            TRY(allocate_own(shared, tensor, object));
        }
    }
    return CLMLC_OK;
}

clmlc_status clm_allocate_tensors(clm_shared *shared, bool *was_read) {
    const clmlc_model *model = shared->model;
    const clm_memory *memory = memory_of(shared);
    const clm_device *device = &shared->workspace->device;
    bool on_arena = arena_is_usable(memory, device);
    TRY(check_fit(model, shared->variant, device, on_arena));
    for (size_t i = 0; i < model->entry_count; i++) {
        clmlc_module *entry = &shared->entries[i];
        entry->objects = calloc(entry->plan->tensor_count + 1, sizeof(cl_mem));
        entry->regions = calloc(entry->plan->tensor_count + 1, sizeof(cl_mem));
        if (!entry->objects || !entry->regions) return clm_out_of_memory();
    }
    if (on_arena && !try_arena(shared)) TRY(check_fit(model, shared->variant, device, false));
    for (size_t i = 0; shared->variant != CLM_CHECKS && i < model->state_count; i++) {
        clm_tensor state = {.facts = model->state[i].facts, .role = CLM_STATE};
        TRY(allocate_own(shared, &state, &shared->state[i].buffer));
    }
    cl_mem *common = calloc(memory->object_count + 1, sizeof *common);
    clmlc_status status = common ? upload_constants(shared, common, was_read) : clm_out_of_memory();
    for (size_t i = 0; i < model->entry_count && !status; i++)
        status = fill_entry(&shared->entries[i], common);
    release(common, memory->object_count);
    free(common);
    return status;
}

void clm_release_tensors(clm_shared *shared) {
    if (!shared->entries) return;
    release_objects(shared);
    for (size_t i = 0; i < shared->model->entry_count; i++) {
        free(shared->entries[i].objects);
        free(shared->entries[i].regions);
    }
    for (size_t i = 0; i < shared->model->state_count; i++) release(&shared->state[i].buffer, 1);
}

/* Fills outputs and temporaries with NaN, so that a read of unwritten memory shows. */
clmlc_status clm_poison(clmlc_module *module, cl_command_queue queue) {
    for (size_t i = 0; i < module->plan->tensor_count; i++) {
        const clm_tensor *tensor = &module->plan->tensors[i];
        size_t bytes = tensor->facts.bytes;
        if (!bytes || (tensor->role != CLM_OUTPUT && !clm_is_temporary(tensor))) continue;
        void *ones = malloc(bytes);
        if (!ones) return clm_out_of_memory();
        memset(ones, 0xFF, bytes);
        size_t origin[3] = {0}, sides[3] = {tensor->width, tensor->height, 1};
        cl_mem object = module->objects[i];
        cl_int code = tensor->is_image ? cl.EnqueueWriteImage(queue, object, true, origin, sides, 0,
                                                              0, ones, 0, NULL, NULL)
                                       : cl.EnqueueWriteBuffer(queue, object, true, 0, bytes, ones,
                                                               0, NULL, NULL);
        free(ones);
        TRY(clm_check(code, "fill a tensor"));
    }
    return CLMLC_OK;
}
