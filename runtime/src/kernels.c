/* Builds the kernel of each step, fits its work-group to the device and binds its arguments. */
#include <stdlib.h>
#include <string.h>

#include "module.h"

/* What a load knows of a source, in whichever entries it stands. */
typedef struct source {
    cl_program program;
    bool is_listed;
    bool was_refused; /* As a step's first choice. */
} source;

static size_t largest_proper_divisor(size_t number) {
    for (size_t factor = 2; factor <= number / factor; factor++)
        if (number % factor == 0) return number / factor;
    return 1;
}

/* Shrinks sides to divisors of themselves, which still divide the global size. True if it did. */
static bool fit_work_group(size_t *sizes, size_t axes, size_t limit, const size_t *longest) {
    for (bool shrunk = false;; shrunk = true) {
        size_t too_long = axes, largest = 0;
        double items = 1;
        for (size_t axis = 0; axis < axes; axis++) {
            if (too_long == axes && sizes[axis] > longest[axis]) too_long = axis;
            if (sizes[axis] > sizes[largest]) largest = axis;
            items *= (double)sizes[axis];
        }
        if (too_long == axes && items <= (double)MAX(limit, 1)) return shrunk;
        size_t axis = too_long < axes ? too_long : largest;
        sizes[axis] = largest_proper_divisor(sizes[axis]);
    }
}

static clmlc_status too_large(const clm_step *step, const clm_device *device) {
    return clm_fail(CLMLC_ERROR_DEVICE,
                    "Step '%.200s' needs a larger work-group than %s allows it. Compile with a "
                    "lower -max_num_threads.",
                    step->name, device->label);
}

static clmlc_status naming_backend(const clm_step *step, clmlc_status status) {
    if (status && strcmp(step->backend, "opencl"))
        clm_explain("\nStep '%.200s' is a kernel of the backend '%s'. First check its name, its "
                    "parameters and its local size.",
                    step->name, step->backend);
    return status;
}

static bool may_fit(const clm_launch *launch, const clm_device *device) {
    size_t sizes[3], axes = launch->global_size.count, most = (size_t)device->facts.max_work_group;
    for (size_t axis = 0; axis < axes; axis++) sizes[axis] = launch->local_size.at[axis];
    return !launch->cooperative || !fit_work_group(sizes, axes, most, device->max_item_sizes);
}

clmlc_status clm_check_work_groups(const clm_plan *plan, const clm_device *device) {
    for (const clm_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        bool fits = step->is_external;
        for (size_t i = 0; i < step->launch_count; i++) fits |= may_fit(&step->launches[i], device);
        if (!fits) return naming_backend(step, too_large(step, device));
    }
    return CLMLC_OK;
}

static clmlc_status try_launch(clmlc_workspace *workspace, const clm_step *step,
                               const clm_launch *launch, source *sources, clm_kernel *kernel) {
    const clm_device *device = &workspace->device;
    cl_program *program = &sources[launch->source_number].program;
    cl_int code;
    if (!*program) TRY(clm_get_program(workspace, launch->source, program));
    kernel->launch = launch;
    kernel->handle = cl.CreateKernel(*program, launch->kernel, &code);
    TRY(clm_check(code, "make a kernel"));

    size_t limit = 0, axes = launch->global_size.count;
    cl_ulong local_bytes = 0;
    TRY(clm_check(cl.GetKernelWorkGroupInfo(kernel->handle, device->id, CL_KERNEL_WORK_GROUP_SIZE,
                                            sizeof limit, &limit, NULL),
                  "describe a kernel"));
    cl.GetKernelWorkGroupInfo(kernel->handle, device->id, CL_KERNEL_LOCAL_MEM_SIZE,
                              sizeof local_bytes, &local_bytes, NULL);
    for (size_t axis = 0; axis < axes; axis++) {
        kernel->global_size[axis] = launch->global_size.at[axis];
        kernel->local_size[axis] = launch->local_size.at[axis];
    }
    bool shrunk = fit_work_group(kernel->local_size, axes, limit, device->max_item_sizes);
    if (launch->cooperative && (shrunk || local_bytes > device->facts.local_bytes))
        return too_large(step, device);
    return CLMLC_OK;
}

/* Some drivers refuse a required work-group size or a large program, so any failure moves on. */
static clmlc_status first_that_fits(clmlc_module *module, size_t index, source *sources) {
    const clm_step *step = &module->plan->steps[index];
    clm_kernel *kernel = &module->kernels[index];
    clmlc_status status = CLMLC_OK;
    bool *was_refused = &sources[step->launches->source_number].was_refused;
    for (size_t i = step->launch_count > 1 && *was_refused; i < step->launch_count; i++) {
        status = try_launch(module->workspace, step, &step->launches[i], sources, kernel);
        if (!status) break;
        if (kernel->handle) cl.ReleaseKernel(kernel->handle);
        else if (!i) *was_refused = true;
        kernel->handle = NULL;
    }
    return status;
}

static clmlc_status bind_arguments(const clmlc_module *module, const clm_kernel *kernel) {
    clm_numbers arguments = kernel->launch->arguments;
    for (cl_uint i = 0; i < arguments.count; i++) {
        const cl_mem *object = &module->objects[arguments.at[i]];
        TRY(clm_check(cl.SetKernelArg(kernel->handle, i, sizeof *object, object), "bind a tensor"));
    }
    clm_numbers numbers = kernel->launch->numbers;
    if (numbers.count)
        TRY(clm_check(cl.SetKernelArg(kernel->handle, (cl_uint)arguments.count,
                                      numbers.count * sizeof *numbers.at, numbers.at),
                      "bind numbers"));
    return CLMLC_OK;
}

static clmlc_status prebuild(clm_shared *shared, source *sources) {
    clm_bytes *texts = calloc(shared->model->source_count + 1, sizeof *texts);
    if (!texts) return clm_out_of_memory();
    size_t count = 0;
    for (size_t entry = 0; entry < shared->model->entry_count; entry++) {
        const clm_plan *plan = shared->entries[entry].plan;
        for (size_t i = 0; i < plan->step_count; i++) {
            const clm_launch *first = plan->steps[i].launches;
            if (!first || sources[first->source_number].is_listed) continue;
            sources[first->source_number].is_listed = true;
            texts[count++] = first->source;
        }
    }
    clmlc_status status = clm_prebuild(shared->workspace, texts, count);
    free(texts);
    return status;
}

static clmlc_status build_entry(clmlc_module *module, source *sources) {
    const clm_plan *plan = module->plan;
    if (!(module->kernels = calloc(plan->step_count + 1, sizeof *module->kernels)))
        return clm_out_of_memory();
    for (size_t i = 0; i < plan->step_count; i++) {
        if (plan->steps[i].is_external) continue;
        const clm_step *step = &plan->steps[i];
        clmlc_status status = first_that_fits(module, i, sources);
        if (!status) status = bind_arguments(module, &module->kernels[i]);
        TRY(naming_backend(step, status));
    }
    return CLMLC_OK;
}

clmlc_status clm_build_kernels(clm_shared *shared) {
    const clmlc_model *model = shared->model;
    source *sources = calloc(model->source_count + 1, sizeof *sources);
    if (!sources) return clm_out_of_memory();
    clmlc_status status = prebuild(shared, sources);
    for (size_t i = 0; i < model->entry_count && !status; i++)
        status = build_entry(&shared->entries[i], sources);
    for (size_t i = 0; i < model->source_count; i++)
        if (sources[i].program) cl.ReleaseProgram(sources[i].program);
    free(sources);
    return status;
}

void clm_release_kernels(clmlc_module *module) {
    for (size_t i = 0; module->kernels && i < module->plan->step_count; i++)
        if (module->kernels[i].handle) cl.ReleaseKernel(module->kernels[i].handle);
    free(module->kernels);
}

clmlc_status clm_bind_tensor(clmlc_module *module, uint32_t tensor, cl_mem buffer) {
    cl.RetainMemObject(buffer);
    cl.ReleaseMemObject(module->objects[tensor]);
    module->objects[tensor] = buffer;
    for (size_t i = 0; i < module->plan->step_count; i++) {
        const clm_kernel *kernel = &module->kernels[i];
        for (size_t j = 0; kernel->handle && j < kernel->launch->arguments.count; j++)
            if (kernel->launch->arguments.at[j] == tensor) TRY(bind_arguments(module, kernel));
    }
    return CLMLC_OK;
}

clmlc_status clm_launch_kernel(const clm_kernel *kernel, cl_command_queue queue, cl_event *event) {
    cl_uint axes = (cl_uint)kernel->launch->global_size.count;
    return clm_check(cl.EnqueueNDRangeKernel(queue, kernel->handle, axes, NULL, kernel->global_size,
                                             kernel->local_size, 0, NULL, event),
                     "launch a kernel");
}
