/* One OpenCL object for each tensor: views of one arena where possible, else pooled objects. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "module.h"

#define SMALLER "Use a half precision, a smaller input or a larger device."

static uint64_t device_bytes(const clm_plan *plan, bool on_arena) {
    return plan->fixed_bytes + (on_arena ? plan->arena_bytes : plan->pool_bytes) + plan->clml_bytes;
}

static long *arena_was_refused(const clm_plan *plan) {
    return &((clm_plan *)plan)->arena_was_refused;
}

static bool arena_is_usable(const clm_plan *plan, const clm_device *device) {
    /* Padding can make the arena the larger of the two. */
    uint64_t room = MAX(device->facts.memory_bytes, device_bytes(plan, false));
    return plan->arena_bytes && plan->arena_bytes <= MIN(device->facts.max_allocation, SIZE_MAX) &&
           device_bytes(plan, true) <= room &&
           clm_allows_arena(device, plan->has_temporary_images);
}

static uint64_t peak_bytes(const clm_plan *plan, const clm_device *device) {
    if (!device) return MAX(device_bytes(plan, true), device_bytes(plan, false));
    bool is_refused = clm_add(arena_was_refused(plan), 0);
    return device_bytes(plan, arena_is_usable(plan, device) && !is_refused);
}

uint64_t clmlc_model_peak_memory(const clmlc_model *model, const clmlc_workspace *workspace) {
    if (!model) return 0;
    const clm_device *device = workspace ? &workspace->device : NULL;
    uint64_t fallback = model->plan.fallback ? peak_bytes(model->plan.fallback, device) : 0;
    return MAX(peak_bytes(&model->plan, device), fallback);
}

static clmlc_status check_fit(const clm_plan *plan, const clm_device *device, bool on_arena) {
    const clmlc_device *facts = &device->facts;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const clm_tensor *tensor = &plan->tensors[i];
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
                            "%" PRIu64 " at once. " SMALLER,
                            tensor->facts.name, tensor->bytes, device->label,
                            facts->max_allocation);
    }
    if (device_bytes(plan, on_arena) > facts->memory_bytes)
        return clm_fail(CLMLC_ERROR_DEVICE,
                        "The model needs %" PRIu64 " bytes, and %s has %" PRIu64 ". " SMALLER,
                        device_bytes(plan, on_arena), device->label, facts->memory_bytes);
    return CLMLC_OK;
}

/* On `region` if there is one, else with memory of its own. */
static cl_int allocate(cl_context context, const clm_tensor *tensor, cl_mem region,
                       cl_mem *object) {
    void *data = tensor->data.size ? (void *)tensor->data.data : NULL;
    cl_ulong flags = data ? CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR : CL_MEM_READ_WRITE;
    cl_int code;
    if (tensor->is_image) {
        cl_image_format format = {CL_RGBA,
                                  strcmp(tensor->storage, "float16") ? CL_FLOAT : CL_HALF_FLOAT};
        cl_image_desc image = {.type = CL_MEM_OBJECT_IMAGE2D,
                               .width = tensor->width,
                               .height = tensor->height,
                               .row_pitch = region ? (size_t)tensor->row_pitch : 0,
                               .buffer = region};
        *object = cl.CreateImage(context, flags, &format, &image, data, &code);
    } else if (region) {
        code = cl.RetainMemObject(*object = region);
    } else {
        *object = cl.CreateBuffer(context, flags, MAX(tensor->facts.bytes, 1), data, &code);
    }
    return code;
}

static void release(cl_mem *objects, size_t count) {
    for (size_t i = 0; objects && i < count; i++) {
        if (objects[i]) cl.ReleaseMemObject(objects[i]);
        objects[i] = NULL;
    }
}

static void release_objects(clmlc_module *module) {
    release(module->objects, module->plan->tensor_count);
    release(module->regions, module->plan->tensor_count);
    release(&module->arena, 1);
}

/* Makes the arena and a view for each temporary tensor, or nothing if the driver refuses any. */
static void try_arena(clmlc_module *module) {
    const clm_plan *plan = module->plan;
    cl_context context = module->workspace->context;
    cl_int code;
    module->arena =
        cl.CreateBuffer(context, CL_MEM_READ_WRITE, (size_t)plan->arena_bytes, NULL, &code);
    for (size_t i = 0; i < plan->tensor_count && !code; i++) {
        const clm_tensor *tensor = &plan->tensors[i];
        if (!clm_is_temporary(tensor) || !tensor->bytes) continue;
        size_t region[] = {(size_t)tensor->offset, (size_t)tensor->arena_bytes};
        module->regions[i] = cl.CreateSubBuffer(module->arena, CL_MEM_READ_WRITE,
                                                CL_BUFFER_CREATE_TYPE_REGION, region, &code);
        if (!code) code = allocate(context, tensor, module->regions[i], &module->objects[i]);
    }
    clm_store(arena_was_refused(plan), code != 0);
    if (code) release_objects(module);
}

static bool borrows_a_slot(const clmlc_module *module, size_t index) {
    const clm_tensor *tensor = &module->plan->tensors[index];
    return !module->arena && clm_is_temporary(tensor) && tensor->largest_of_slot != index;
}

clmlc_status clm_allocate_tensors(clmlc_module *module) {
    const clm_plan *plan = module->plan;
    const clm_device *device = &module->workspace->device;
    bool on_arena = arena_is_usable(plan, device);
    TRY(check_fit(plan, device, on_arena));
    module->objects = calloc(plan->tensor_count + 1, sizeof(cl_mem));
    module->regions = calloc(plan->tensor_count + 1, sizeof(cl_mem));
    if (!module->objects || !module->regions) return clm_out_of_memory();
    if (on_arena) try_arena(module);
    if (on_arena && !module->arena) TRY(check_fit(plan, device, false));

    cl_context context = module->workspace->context;
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (!module->objects[i] && !borrows_a_slot(module, i))
            TRY(clm_check(allocate(context, &plan->tensors[i], NULL, &module->objects[i]),
                          "allocate a tensor"));
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (borrows_a_slot(module, i))
            cl.RetainMemObject(module->objects[i] =
                                   module->objects[plan->tensors[i].largest_of_slot]);
    return CLMLC_OK;
}

void clm_release_tensors(clmlc_module *module) {
    release_objects(module);
    free(module->objects);
    free(module->regions);
}

/* Fills all that steps write with NaN, so that a read of unwritten memory shows. */
clmlc_status clm_poison(clmlc_module *module, cl_command_queue queue) {
    for (size_t i = 0; i < module->plan->tensor_count; i++) {
        const clm_tensor *tensor = &module->plan->tensors[i];
        size_t bytes = tensor->facts.bytes;
        bool is_kept = tensor->role == CLM_INPUT || tensor->role == CLM_CONSTANT;
        if (is_kept || tensor->role == CLM_STATUS || !bytes) continue;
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
