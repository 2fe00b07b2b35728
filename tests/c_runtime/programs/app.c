/* Uses the C interface as an application with its own OpenCL work would. It needs the layer.
 *
 *     app MODEL INPUT OUTPUT OTHER_INPUT OTHER_OUTPUT
 *
 * It prints the peak memory. The runtime's own table stands in for the application's OpenCL.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../runtime/src/opencl.h"
#include "../../runtime/src/system.h"
#include "check.h"

#define REFUSED(call, words) GIVES(call, CLMLC_ERROR_ARGUMENT, words)

static clm_bytes file, inputs[2], outputs[2];
static unsigned char result[1 << 16];
static cl_context context;
static cl_command_queue queue;

static cl_mem buffer(cl_context owner, cl_ulong flags, size_t bytes) {
    return cl.CreateBuffer(owner, flags, bytes, NULL, NULL);
}

static bool gives(clmlc_module *module, int which) {
    OK(clmlc_get_output(module, 0, result, outputs[which].size));
    return !memcmp(result, outputs[which].data, outputs[which].size);
}

static void set(clmlc_module *module, int which) {
    OK(clmlc_set_input(module, 0, inputs[which].data, inputs[which].size));
}

static void wrong_calls(clmlc_module *module, cl_context other) {
    size_t bytes = MAX(inputs->size, outputs->size);
    REFUSED(clmlc_run(NULL), "NULL");
    REFUSED(clmlc_run(module), "is missing");
    REFUSED(clmlc_get_output(module, 0, result, outputs->size), "no value yet");
    REFUSED(clmlc_set_input(module, 1, result, 4), "no input 1");
    REFUSED(clmlc_set_input(module, 0, result, 4), "bytes of float32, not 4");
    REFUSED(clmlc_set_input(module, 0, NULL, inputs->size), "NULL");
    REFUSED(clmlc_bind_input(module, 0, buffer(context, 0, 4)), "too small");
    REFUSED(clmlc_bind_input(module, 0, buffer(other, 0, bytes)), "another context");
    REFUSED(clmlc_bind_input(module, 0, buffer(context, CL_MEM_WRITE_ONLY, bytes)), "write-only");
    REFUSED(clmlc_bind_output(module, 0, buffer(context, CL_MEM_READ_ONLY, bytes)), "read-only");
    cl_mem both = buffer(context, 0, bytes);
    OK(clmlc_bind_input(module, 0, both));
    REFUSED(clmlc_bind_output(module, 0, both), "both an output");
    size_t start[] = {0, outputs->size};
    cl_mem part = cl.CreateSubBuffer(both, 0, CL_BUFFER_CREATE_TYPE_REGION, start, NULL);
    REFUSED(clmlc_bind_output(module, 0, part), "both an output");
    REFUSED(clmlc_set_input(module, 0, inputs->data, inputs->size), "is bound");
    OK(clmlc_bind_input(module, 0, NULL));
}

/* The queue is held up by an event of ours, so a call that waited would never return. */
static void without_blocking(clmlc_module *module) {
    cl_event (*create_gate)(cl_context, cl_int *);
    cl_int (*open_gate)(cl_event, cl_int);
    CHECK(clm_set_function(&create_gate, clm_opencl_symbol("clCreateUserEvent")));
    CHECK(clm_set_function(&open_gate, clm_opencl_symbol("clSetUserEventStatus")));
    cl_event gate = create_gate(context, NULL);
    CHECK(
        !cl.EnqueueWriteBuffer(queue, buffer(context, 0, 4), false, 0, 4, "gate", 1, &gate, NULL));
    bool done = true;
    set(module, 1);
    OK(clmlc_start(module));
    OK(clmlc_poll(module, &done));
    CHECK(!done);
    open_gate(gate, CL_COMPLETE);
    while (!done) OK(clmlc_poll(module, &done));
    CHECK(gives(module, 1));
    set(module, 0);
    OK(clmlc_start(module));
    CHECK(gives(module, 0));
}

static void with_bound_buffers(clmlc_module *module) {
    for (int which = 0; which < 2; which++) {
        cl_mem in = buffer(context, CL_MEM_READ_ONLY, inputs->size + 64);
        cl_mem out = buffer(context, CL_MEM_WRITE_ONLY, outputs->size);
        OK(clmlc_bind_input(module, 0, in));
        OK(clmlc_bind_output(module, 0, out));
        CHECK(!cl.EnqueueWriteBuffer(queue, in, false, 0, inputs->size, inputs[which].data, 0, NULL,
                                     NULL));
        cl.ReleaseMemObject(in);
        OK(clmlc_start(module));
        CHECK(!cl.EnqueueReadBuffer(queue, out, true, 0, outputs->size, result, 0, NULL, NULL));
        CHECK(!memcmp(result, outputs[which].data, outputs->size) && gives(module, which));
        cl.ReleaseMemObject(out);
    }
    OK(clmlc_bind_input(module, 0, NULL));
    OK(clmlc_bind_output(module, 0, NULL));
    REFUSED(clmlc_get_output(module, 0, result, outputs->size), "no value yet");
    set(module, 0);
    OK(clmlc_run(module));
    CHECK(gives(module, 0));
}

int main(int count, char **words) {
    CHECK(count == 6 && clm_read_file(words[1], &file));
    for (int i = 0; i < 4; i++)
        CHECK(clm_read_file(words[2 + i], &(i % 2 ? outputs : inputs)[i / 2]));

    clmlc_workspace *application, *other, *workspace;
    clmlc_options options = {0};
    REFUSED(clmlc_workspace_create(&options, &workspace), "`size`");
    OK(clmlc_workspace_create(NULL, &application));
    OK(clmlc_workspace_create(NULL, &other));
    context = clmlc_workspace_context(application);
    queue = clmlc_workspace_queue(application);
    options = (clmlc_options){.size = sizeof options, .queue = queue, .priority = CLMLC_HINT_LOW};
    REFUSED(clmlc_workspace_create(&options, &workspace), "priority are fixed");
    options.priority = CLMLC_HINT_DEFAULT;
    options.performance = CLMLC_HINT_LOW;
    OK(clmlc_workspace_create(&options, &workspace));
    clmlc_workspace_release(application);
    CHECK(clmlc_workspace_context(workspace) == context);

    /* At an odd address, as an asset in an APK may be. */
    unsigned char *copy = malloc(file.size + 1);
    clmlc_model *model;
    clmlc_module *module;
    OK(clmlc_model_from_memory(memcpy(copy + 1, file.data, file.size), file.size, &model));
    printf("%llu\n", (unsigned long long)clmlc_model_peak_memory(model, workspace));
    OK(clmlc_module_load(workspace, model, &module));
    wrong_calls(module, clmlc_workspace_context(other));
    for (int records = 0; records < 2; records++) {
        bool active;
        OK(clmlc_set_recording(module, records, &active));
        CHECK(active == records);
        without_blocking(module);
        with_bound_buffers(module);
    }
    const clmlc_step_time *rows;
    size_t steps;
    set(module, 1);
    OK(clmlc_profile(module, &rows, &steps));
    CHECK(steps && rows[steps - 1].milliseconds > 0 && gives(module, 1));
    CHECK(clmlc_workspace_queue(workspace) == queue);

    OK(clmlc_start(module));
    clmlc_module_release(module);
    clmlc_model_release(model);
    clmlc_workspace_release(workspace);
    clmlc_workspace_release(other);
    free(copy);
    return 0;
}
