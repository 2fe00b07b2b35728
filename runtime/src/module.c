/* Loads a module and runs it. */
#include "module.h"

#include <stdlib.h>
#include <string.h>

/* Lets the GPU start while the host still enqueues. MNN uses this interval on Adreno. */
enum { ADRENO_FLUSH_INTERVAL = 10 };

static clmlc_status load(clmlc_module *module) {
    TRY(clm_check_file(module->model, false));
    clmlc_status status = clm_load_clml(module);
    if (!status) status = clm_allocate_tensors(module);
    /* Checked last, so that it vouches for the weights that the device got. */
    TRY(clm_check_file(module->model, true));
    if (*module->warning) clm_log(module->warning);
    TRY(status);
    TRY(clm_build_kernels(module));
    return clm_create_ports(module);
}

clmlc_status clmlc_module_load(clmlc_workspace *workspace, const clmlc_model *model,
                               clmlc_module **out) {
    NEED(out);
    *out = NULL;
    NEED(workspace);
    NEED(model);
    TRY(clm_check_process());
    clmlc_module *module = calloc(1, sizeof *module);
    if (!module) return clm_out_of_memory();
    module->workspace = workspace;
    module->model = (clmlc_model *)model;
    clm_add(&workspace->references, 1);
    clm_add(&module->model->references, 1);
    module->plan = &model->plan;
    module->poisons = !strcmp(clm_environment("CLMLC_POISON"), "1");
    if (!strcmp(workspace->device.facts.kind, "adreno"))
        module->flush_interval = ADRENO_FLUSH_INTERVAL;
    clmlc_status status = load(module);
    /* The device has the weights now. */
    clm_drop_pages(&model->mapping);
    if (status)
        clmlc_module_release(module);
    else
        *out = module;
    return status;
}

void clmlc_module_release(clmlc_module *module) {
    if (!module || clm_has_inherited_driver()) return;
    cl.Finish(module->workspace->queue);
    if (module->started) cl.ReleaseEvent(module->started);
    clm_stop_recording(module);
    clm_release_clml(module);
    clm_release_kernels(module);
    clm_release_ports(module);
    clm_release_tensors(module);
    clm_drop_model(module->model);
    clmlc_workspace_release(module->workspace);
    free(module->rows);
    free(module);
}

const char *clmlc_module_warning(const clmlc_module *module) {
    return module && *module->warning ? module->warning : NULL;
}

clmlc_status clmlc_run(clmlc_module *module) {
    NEED(module);
    if (clm_profiling_requested()) {
        const clmlc_step_time *rows;
        size_t count;
        TRY(clmlc_profile(module, &rows, &count));
        clm_print_profile(module, clm_log);
        return CLMLC_OK;
    }
    TRY(clm_enqueue_run(module, module->workspace->queue, NULL));
    return clm_conclude(module, cl.Finish(module->workspace->queue));
}

clmlc_status clmlc_start(clmlc_module *module) {
    NEED(module);
    if (clm_profiling_requested()) return clmlc_run(module);
    cl_command_queue queue = module->workspace->queue;
    TRY(clm_enqueue_run(module, queue, NULL));
    if (module->started) cl.ReleaseEvent(module->started);
    module->started = NULL;
    /* Without an event to wait for later, wait now. */
    if (clm_fence(module, &module->started)) return clm_conclude(module, cl.Finish(queue));
    return clm_check(cl.Flush(queue), "start the model");
}

clmlc_status clmlc_poll(clmlc_module *module, bool *done) {
    NEED(module);
    NEED(done);
    TRY(clm_check_process());
    cl_int state = CL_COMPLETE;
    if (module->started)
        TRY(clm_check(cl.GetEventInfo(module->started, CL_EVENT_COMMAND_EXECUTION_STATUS,
                                      sizeof state, &state, NULL),
                      "look at the run"));
    /* A negative state is an error, which waiting reports. */
    *done = state <= CL_COMPLETE;
    return *done ? clmlc_wait(module) : CLMLC_OK;
}

clmlc_status clmlc_set_flush_interval(clmlc_module *module, uint32_t steps) {
    NEED(module);
    module->recorder.is_stale |= steps != module->flush_interval;
    module->flush_interval = steps;
    return CLMLC_OK;
}
