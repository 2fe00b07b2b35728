#include "workspace.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static clmlc_status read_options(const clmlc_options *given, clmlc_options *options) {
    *options = (clmlc_options){0};
    if (!given) return CLMLC_OK;
    /* An app that was built with an earlier header has fewer fields. */
    if (given->size < offsetof(clmlc_options, on_build))
        return clm_fail(CLMLC_ERROR_ARGUMENT, "Set the options' `size` to sizeof(clmlc_options).");
    memcpy(options, given, MIN(given->size, sizeof *options));
    if ((unsigned)options->performance > CLMLC_HINT_LOW ||
        (unsigned)options->priority > CLMLC_HINT_LOW)
        return clm_fail(CLMLC_ERROR_ARGUMENT, "Unknown hint. Use one of CLMLC_HINT_*.");
    if (options->queue && (options->device || options->priority))
        return clm_fail(CLMLC_ERROR_ARGUMENT,
                        "A queue's device and priority are fixed when its context is made. Leave "
                        "`device` and `priority` zero, or `queue`.");
    return CLMLC_OK;
}

static clmlc_status adopt(clmlc_workspace *workspace, const clmlc_options *options) {
    cl_command_queue queue = options->queue;
    cl_context context;
    cl_device_id id;
    cl_ulong properties;
    if (cl.GetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL) ||
        cl.GetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof id, &id, NULL) ||
        cl.GetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL))
        return clm_fail(CLMLC_ERROR_ARGUMENT, "`queue` is not a command queue. Pass a live one.");
    if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
        return clm_fail(CLMLC_ERROR_ARGUMENT, "The queue is out of order. Pass an in-order one.");
    cl.RetainContext(workspace->context = context);
    cl.RetainCommandQueue(workspace->queue = queue);
    TRY(clm_describe_device(id, &workspace->device));

    cl_int(CL_CALL * set_hint)(cl_context, cl_uint);
    if (options->performance && clm_has_extension(&workspace->device, "cl_qcom_perf_hint") &&
        clm_set_function(&set_hint,
                         clm_extension_function(workspace->device.platform, "clSetPerfHintQCOM")))
        return clm_check(
            set_hint(context, CL_CONTEXT_PERF_HINT_QCOM + (cl_uint)options->performance),
            "set the performance hint");
    return CLMLC_OK;
}

static clmlc_status open_device(clmlc_workspace *workspace, const clmlc_options *options) {
    clm_device *device = &workspace->device;
    const char *request = options->device ? options->device : clm_environment("CLMLC_DEVICE");
    cl_device_id id = NULL;
    TRY(clm_choose_device(request, &id));
    TRY(clm_describe_device(id, device));

    intptr_t properties[7] = {CL_CONTEXT_PLATFORM, (intptr_t)device->platform};
    intptr_t *next = properties + 2;
    if (options->performance && clm_has_extension(device, "cl_qcom_perf_hint")) {
        *next++ = CL_CONTEXT_PERF_HINT_QCOM;
        *next++ = CL_CONTEXT_PERF_HINT_QCOM + (intptr_t)options->performance;
    }
    if (options->priority && clm_has_extension(device, "cl_qcom_priority_hint")) {
        *next++ = CL_CONTEXT_PRIORITY_HINT_QCOM;
        *next++ = CL_CONTEXT_PRIORITY_HINT_QCOM + (intptr_t)options->priority;
    }
    cl_int code;
    workspace->context = cl.CreateContext(properties, 1, &id, NULL, NULL, &code);
    TRY(clm_check(code, "make a context"));
    workspace->queue = cl.CreateCommandQueue(workspace->context, id, 0, &code);
    return clm_check(code, "make a queue");
}

clmlc_status clmlc_workspace_create(const clmlc_options *given, clmlc_workspace **out) {
    NEED(out);
    *out = NULL;
    clmlc_options options;
    TRY(read_options(given, &options));
    TRY(clm_load_opencl());
    clmlc_workspace *workspace = calloc(1, sizeof *workspace);
    if (!workspace) return clm_out_of_memory();
    workspace->references = 1;
    workspace->lock = (clm_mutex)CLM_MUTEX_INITIALIZER;
    workspace->on_build = options.on_build;
    workspace->on_build_context = options.on_build_context;
    if (options.cache_directory)
        snprintf(workspace->cache_directory, CLM_PATH_BYTES, "%s", options.cache_directory);
    else
        clm_default_cache_directory(workspace->cache_directory);
    clmlc_status status = (options.queue ? adopt : open_device)(workspace, &options);
    if (status)
        clmlc_workspace_release(workspace);
    else
        *out = workspace;
    return status;
}

void clmlc_workspace_release(clmlc_workspace *workspace) {
    if (!workspace || clm_has_inherited_driver() || clm_add(&workspace->references, -1)) return;
    for (size_t i = 0; i < CLM_PROGRAMS_IN_MEMORY; i++)
        if (workspace->recent[i].program) cl.ReleaseProgram(workspace->recent[i].program);
    if (workspace->profiling_queue) cl.ReleaseCommandQueue(workspace->profiling_queue);
    if (workspace->queue) cl.ReleaseCommandQueue(workspace->queue);
    if (workspace->context) cl.ReleaseContext(workspace->context);
    free(workspace->device.extensions);
    free(workspace);
}

const clmlc_device *clmlc_workspace_device(const clmlc_workspace *workspace) {
    return workspace ? &workspace->device.facts : NULL;
}

cl_context clmlc_workspace_context(const clmlc_workspace *workspace) {
    return workspace ? workspace->context : NULL;
}

cl_command_queue clmlc_workspace_queue(const clmlc_workspace *workspace) {
    return workspace ? workspace->queue : NULL;
}

clmlc_status clm_profiling_queue(clmlc_workspace *workspace, cl_command_queue *queue) {
    cl_int code = 0;
    clm_lock(&workspace->lock);
    if (!workspace->profiling_queue)
        workspace->profiling_queue = cl.CreateCommandQueue(workspace->context, workspace->device.id,
                                                           CL_QUEUE_PROFILING_ENABLE, &code);
    *queue = workspace->profiling_queue;
    clm_unlock(&workspace->lock);
    return clm_check(code, "make a queue for profiling");
}
