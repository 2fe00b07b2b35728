/* Hands CLML steps to the shim, a separate library because it is built against Qualcomm's SDK. */
#include <stdio.h>
#include <stdlib.h>

#include "module.h"

#ifdef _WIN32
#define SHIM_NAME "clmlc_clml.dll"
#else
#define SHIM_NAME "libclmlc_clml.so"
#endif

static void *find_in_opencl(void *library, const char *name) {
    (void)library;
    return clm_opencl_symbol(name);
}

static bool resolve(void *function_pointer, void *library, const char *name,
                    char reason[CLM_REASON_BYTES]) {
    if (clm_set_function(function_pointer, clm_symbol(library, name))) return true;
    snprintf(reason, CLM_REASON_BYTES, "it lacks %s", name);
    return false;
}

static bool open_shim(clm_shim *shim, char message[CLM_SHIM_MESSAGE]) {
    const char *chosen = clm_environment("CLMLC_CLML_SHIM"), *name = *chosen ? chosen : SHIM_NAME;
    char reason[CLM_REASON_BYTES];
    void *library = clm_open_library(name, reason);
    if (library && resolve(&shim->load, library, "clmlc_clml_load", reason) &&
        resolve(&shim->enqueue, library, "clmlc_clml_enqueue", reason) &&
        resolve(&shim->describe, library, "clmlc_clml_describe", reason) &&
        resolve(&shim->release, library, "clmlc_clml_release", reason))
        return true;
    snprintf(message, CLM_SHIM_MESSAGE,
             "the shim %.300s cannot be loaded (%s). Make it with `clmlc clml build`, and ship it "
             "with the program or set CLMLC_CLML_SHIM",
             name, reason);
    return false;
}

clmlc_status clm_load_clml(clm_shared *shared) {
    const clmlc_model *model = shared->model;
    const clmlc_workspace *workspace = shared->workspace;
    clm_shim *shim = &shared->shim;
    size_t clml_steps = 0;
    for (size_t i = 0; i < model->entry_count; i++) clml_steps += model->entries[i].plan.clml_steps;
    if (!clml_steps) return CLMLC_OK;
    clmlc_clml_program *programs = calloc(clml_steps, sizeof *programs);
    if (!programs) return clm_out_of_memory();
    uint32_t count = 0;
    size_t most_borders = 1;
    bool can_fall_back = true;
    for (size_t i = 0; i < model->entry_count; i++) {
        const clm_plan *plan = &model->entries[i].plan;
        shared->entries[i].first_program = count;
        can_fall_back &= plan->fallback || !plan->clml_steps;
        for (size_t s = 0; s < plan->step_count; s++) {
            const clm_step *step = &plan->steps[s];
            if (!step->is_clml) continue;
            programs[count++] = (clmlc_clml_program){step->program.data, step->program.size};
            most_borders = MAX(most_borders, step->reads.count + step->writes.count);
        }
    }
    char message[CLM_SHIM_MESSAGE] = "";
    if (open_shim(shim, message))
        shim->model = shim->load(CLMLC_CLML_ABI, find_in_opencl, NULL, workspace->context,
                                 workspace->device.id, workspace->queue, programs, count, message);
    free(programs);
    clm_make_printable(message);
    if (!shim->model && !can_fall_back)
        return clm_fail(CLMLC_ERROR_DEVICE,
                        "CLML is not used, and the file has no fallback plan: %s.", message);
    if (shim->model) {
        snprintf(shared->warning, sizeof shared->warning, "%s", message);
    } else {
        snprintf(shared->warning, sizeof shared->warning,
                 "CLML is not used, and the model runs on OpenCL kernels: %s.", message);
        shared->variant = CLM_WITHOUT_CLML;
    }
    shim->borders = calloc(most_borders, sizeof *shim->borders);
    return shim->borders ? CLMLC_OK : clm_out_of_memory();
}

void clm_release_clml(clm_shared *shared) {
    char message[CLMLC_CLML_MESSAGE] = "";
    if (shared->shim.model && shared->shim.release(shared->shim.model, message)) clm_log(message);
    free(shared->shim.borders);
}

clmlc_status clm_enqueue_clml(clmlc_module *module, const clm_step *step, uint32_t program,
                              cl_command_queue queue, cl_event *events) {
    const clm_shim *shim = &module->shared->shim;
    uint32_t count = 0;
    for (size_t i = 0; i < step->reads.count; i++)
        shim->borders[count++] = module->objects[step->reads.at[i]];
    for (size_t i = 0; i < step->writes.count; i++)
        shim->borders[count++] = module->objects[step->writes.at[i]];
    char message[CLMLC_CLML_MESSAGE];
    message[0] = '\0';
    if (!shim->enqueue(shim->model, program, queue, shim->borders, count, (void **)events, message))
        return CLMLC_OK;
    return clm_fail(CLMLC_ERROR_DEVICE,
                    "CLML failed in step '%.200s': %s. Compile without -libs=clml to avoid it.",
                    step->name, message);
}

const char *clmlc_module_clml(const clmlc_module *module) {
    const clm_shim *shim = module ? &module->shared->shim : NULL;
    return shim && shim->model ? shim->describe(shim->model) : NULL;
}
