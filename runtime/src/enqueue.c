/* Puts one whole run on a queue: the inputs, the steps and the outputs. */
#include "module.h"

static clmlc_status enqueue_steps(clmlc_module *module, cl_command_queue queue, cl_event *events) {
    const clm_plan *plan = module->plan;
    uint32_t programs = 0;
    for (size_t i = 0, flushed = 0; i < plan->step_count;) {
        const clm_step *step = &plan->steps[i];
        const clm_kernel *kernel = &module->kernels[i];
        bool replays = kernel->recording && !events;
        if (step->is_clml)
            TRY(clm_enqueue_clml(module, step, programs++, queue, events));
        else
            TRY(replays ? clm_replay(module, kernel) : clm_launch_kernel(kernel, queue, events));
        if (events) events += step->is_clml ? step->label_count : 1;
        i += replays ? kernel->recorded_steps : 1;
        if (module->flush_interval && i - flushed >= module->flush_interval) {
            cl.Flush(queue);
            flushed = i;
        }
    }
    return CLMLC_OK;
}

clmlc_status clm_enqueue_run(clmlc_module *module, cl_command_queue queue, cl_event *events) {
    TRY(clm_check_process());
    if (module->runs_in_flight == CLM_MOST_RUNS_IN_FLIGHT) TRY(clmlc_wait(module));
    if (module->recorder.queue && module->recorder.is_stale) clm_record(module);
    clmlc_status status = clm_upload(module, queue);
    if (!status && module->poisons) status = clm_poison(module, queue);
    if (!status) status = clm_clear_status(module, queue);
    if (!status) status = enqueue_steps(module, queue, events);
    if (!status) status = clm_download(module, queue);
    /* Transfers that were enqueued must not outlive the call that failed. */
    if (status) cl.Finish(queue);
    module->has_run = !status;
    return status;
}
