/* cl_qcom_recordable_queues: records each run of kernel steps once, and replays it. */
#include "module.h"

static void drop_recordings(clmlc_module *module) {
    cl.Finish(module->workspace->queue);
    for (size_t i = 0; i < module->plan->step_count; i++) {
        clm_kernel *kernel = &module->kernels[i];
        if (kernel->recording) module->live->recorder.release(kernel->recording);
        kernel->recording = NULL;
    }
}

void clm_stop_recording(clmlc_module *module) {
    if (!module->live->recorder.queue) return;
    drop_recordings(module);
    cl.ReleaseCommandQueue(module->live->recorder.queue);
    module->live->recorder.queue = NULL;
}

static bool record_from(clmlc_module *module, size_t start) {
    const clm_recorder *recorder = &module->live->recorder;
    size_t most = MIN(recorder->most_launches, module->plan->step_count - start), count = 0;
    if (module->live->flush_interval) most = MIN(most, module->live->flush_interval);
    clm_kernel *first = &module->kernels[start];
    cl_int code;
    if (!(first->recording = recorder->begin(recorder->queue, &code))) return false;
    bool whole = true;
    for (; whole && count < most && first[count].handle; count++)
        whole = !clm_launch_kernel(first + count, recorder->queue, NULL);
    first->recorded_steps = count;
    return !recorder->end(first->recording) && whole;
}

/* If the driver refuses, the module goes back to ordinary launches. */
void clm_record(clmlc_module *module) {
    drop_recordings(module);
    module->live->recorder.is_stale = false;
    for (size_t i = 0; i < module->plan->step_count;) {
        if (module->kernels[i].handle && !record_from(module, i)) {
            clm_stop_recording(module);
            return;
        }
        i += MAX(module->kernels[i].recorded_steps, 1);
    }
}

static void open_recorder(clm_recorder *recorder, const clmlc_workspace *workspace) {
    const clm_device *device = &workspace->device;
    cl_uint most = 0;
#define FIND(field, name)                                                                          \
    clm_set_function(&recorder->field, clm_extension_function(device->platform, name))
    if (!clm_has_extension(device, "cl_qcom_recordable_queues") ||
        !FIND(begin, "clNewRecordingQCOM") || !FIND(end, "clEndRecordingQCOM") ||
        !FIND(release, "clReleaseRecordingQCOM") || !FIND(replay, "clEnqueueRecordingQCOM") ||
        cl.GetDeviceInfo(device->id, CL_DEVICE_RECORDABLE_QUEUE_MAX_SIZE, sizeof most, &most,
                         NULL) ||
        !most)
        return;
#undef FIND
    recorder->most_launches = most;
    recorder->queue =
        cl.CreateCommandQueue(workspace->context, device->id, CL_QUEUE_RECORDABLE_QCOM, NULL);
}

clmlc_status clmlc_set_recording(clmlc_module *module, bool wanted, bool *active) {
    NEED(module);
    TRY(clm_check_process());
    clm_stop_recording(module);
    if (wanted) open_recorder(&module->live->recorder, module->workspace);
    if (module->live->recorder.queue) clm_record(module);
    if (active) *active = module->live->recorder.queue != NULL;
    return CLMLC_OK;
}

clmlc_status clm_replay(const clmlc_module *module, const clm_kernel *first) {
    const clm_recorder *recorder = &module->live->recorder;
    return clm_check(recorder->replay(module->workspace->queue, first->recording, 0, NULL, 0, NULL,
                                      0, NULL, 0, NULL, 0, NULL, NULL),
                     "replay a recording");
}
