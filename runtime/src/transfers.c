/* Moves inputs and outputs through pinned memory, so that a run needs to wait only once. */
#include <stdlib.h>
#include <string.h>

#include "module.h"

enum { STAGING_ALIGNMENT = 256, FENCE_BYTES = 4, EVEN_BYTES = 4096 };

static bool is_varying_input(const clmlc_module *module, const clm_port *port) {
    return port->is_input && module->plan->tensors[port->tensor].facts.varies;
}

/* A discrete GPU reads pinned memory fastest, but there is little of it. Other devices share the
 * host's memory, so for them a second copy pays only while it costs less than a wait. */
static size_t staged_bytes(const clmlc_module *module, const clm_port *port) {
    size_t most = module->workspace->device.is_discrete ? 1u << 26 : 1u << 22;
    /* A run may give much less of an input than it has room for. */
    if (port->bytes > most) return is_varying_input(module, port) ? most : 0;
    return (size_t)clm_round_up(port->bytes, STAGING_ALIGNMENT);
}

bool clm_stages_input(const clmlc_module *module, const clm_port *port) {
    return port->given && port->given <= staged_bytes(module, port);
}

clmlc_status clm_create_ports(clmlc_module *module) {
    const clm_plan *plan = module->plan;
    size_t inputs = plan->inputs.count;
    clm_port *ports = module->inputs = calloc(clm_port_count(module) + 1, sizeof *ports);
    if (!ports) return clm_out_of_memory();
    module->outputs = ports + inputs;
    uint64_t total = STAGING_ALIGNMENT; /* The first bytes receive the fence. */
    for (size_t i = 0; i < clm_port_count(module); i++) {
        ports[i].tensor = i < inputs ? plan->inputs.at[i] : plan->outputs.at[i - inputs];
        ports[i].bytes = plan->tensors[ports[i].tensor].facts.bytes;
        ports[i].given = ports[i].reach = ports[i].bytes;
        ports[i].is_input = i < inputs;
        ports[i].sent = SIZE_MAX;
        ports[i].has_value = !ports[i].bytes;
        cl.RetainMemObject(ports[i].own = module->objects[ports[i].tensor]);
        total += staged_bytes(module, &ports[i]);
    }
    total += (uint64_t)clm_status_bytes(plan) * CLM_MOST_RUNS_IN_FLIGHT;
    size_t size = (size_t)total;
    if (size != total) return clm_out_of_memory();
    cl_context context = module->workspace->context;
    cl_int code;
    module->pinned =
        cl.CreateBuffer(context, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, size, NULL, &code);
    TRY(clm_check(code, "allocate pinned memory"));
    module->staging =
        cl.EnqueueMapBuffer(module->workspace->queue, module->pinned, true,
                            CL_MAP_READ | CL_MAP_WRITE, 0, size, 0, NULL, NULL, &code);
    TRY(clm_check(code, "map pinned memory"));
    unsigned char *next = module->staging + STAGING_ALIGNMENT;
    for (size_t i = 0; i < clm_port_count(module); next += staged_bytes(module, &ports[i++]))
        if (staged_bytes(module, &ports[i])) ports[i].staged = next;
    module->statuses = (uint32_t *)(void *)next;
    return CLMLC_OK;
}

void clm_release_ports(clmlc_module *module) {
    cl_command_queue queue = module->workspace->queue;
    if (module->staging) {
        cl.EnqueueUnmapMemObject(queue, module->pinned, module->staging, 0, NULL, NULL);
        cl.Finish(queue);
    }
    if (module->pinned) cl.ReleaseMemObject(module->pinned);
    if (module->live->fence) cl.ReleaseMemObject(module->live->fence);
    for (size_t i = 0; module->inputs && i < clm_port_count(module); i++) {
        cl.ReleaseMemObject(module->inputs[i].own);
        if (module->inputs[i].bound) cl.ReleaseMemObject(module->inputs[i].bound);
        clm_unlink(&module->inputs[i]);
    }
    free(module->inputs);
}

static const char *name_of(const clmlc_module *module, const clm_port *port) {
    return module->plan->tensors[port->tensor].facts.name;
}

clmlc_status clm_check_inputs(const clmlc_module *module) {
    for (const clm_port *port = module->inputs; port < module->outputs; port++)
        if (!port->has_value && !port->bound && !port->lent)
            return clm_fail(CLMLC_ERROR_ARGUMENT,
                            "Input '%.200s' is missing. Call clmlc_set_input or clmlc_bind_input.",
                            name_of(module, port));
    return CLMLC_OK;
}

/* Intel's CPU runtime takes up to 200 times longer to copy a count of bytes with no small factors,
 * such as the 1036799 of U at 1080p. So a CPU gets a varying input in two parts. */
clmlc_status clm_write_input(const clmlc_module *module, const clm_port *port, const void *data,
                             cl_command_queue queue, bool blocks, cl_event *event) {
    bool splits = is_varying_input(module, port) && port->given > EVEN_BYTES &&
                  !strcmp(module->workspace->device.facts.kind, "cpu");
    size_t rest = splits ? port->given % EVEN_BYTES : 0, bulk = port->given - rest;
    cl_int code = 0;
    if (rest)
        code = cl.EnqueueWriteBuffer(queue, port->own, blocks, bulk, rest,
                                     (const unsigned char *)data + bulk, 0, NULL, NULL);
    if (bulk && !code)
        code = cl.EnqueueWriteBuffer(queue, port->own, blocks, 0, bulk, data, 0, NULL, event);
    return clm_check(code, "write an input");
}

clmlc_status clm_upload(clmlc_module *module, cl_command_queue queue) {
    for (clm_port *port = module->inputs; port < module->outputs; port++) {
        if (is_varying_input(module, port)) TRY(clm_send_length(module, port, queue));
        const void *data = port->lent ? port->lent : port->is_staged ? port->staged : NULL;
        if (data) TRY(clm_write_input(module, port, data, queue, false, NULL));
        port->has_value |= port->lent != NULL;
        port->is_staged = false;
    }
    return CLMLC_OK;
}

/* A read, since LiteRT found the events of markers unreliable on Adreno. */
static void fence(clmlc_module *module, cl_command_queue queue, cl_event *event) {
    cl_int code = 0;
    cl_mem *buffer = &module->live->fence;
    if (!*buffer)
        *buffer = cl.CreateBuffer(module->workspace->context, CL_MEM_READ_WRITE, FENCE_BYTES, NULL,
                                  &code);
    if (code || cl.EnqueueReadBuffer(queue, *buffer, false, 0, FENCE_BYTES, module->staging, 0,
                                     NULL, event))
        *event = NULL;
}

clmlc_status clm_download(clmlc_module *module, cl_command_queue queue, cl_event *end) {
    size_t count = module->plan->outputs.count, reads = module->plan->status != NULL;
    for (clm_port *port = module->outputs; port < module->outputs + count; port++) {
        port->has_value = true;
        port->is_staged = port->staged && !port->lent && !port->bound && !clm_is_connected(port);
        reads += port->is_staged || port->lent;
    }
    if (end && !reads) fence(module, queue, end);
    for (const clm_port *port = module->outputs; port < module->outputs + count; port++)
        if (port->is_staged || port->lent)
            TRY(clm_check(cl.EnqueueReadBuffer(queue, module->objects[port->tensor], false, 0,
                                               port->bytes, port->lent ? port->lent : port->staged,
                                               0, NULL, --reads ? NULL : end),
                          "read an output"));
    return clm_fetch_status(module, queue, end);
}

const void *clm_alternate_output(clmlc_module *module) {
    clm_port *port = module->outputs;
    port->staged = module->staging + ((port->staged - module->staging) ^ (STAGING_ALIGNMENT / 2));
    return port->staged;
}

clmlc_status clm_find_port(clmlc_module *module, bool is_input, size_t index, clm_port **port) {
    NEED(module);
    size_t count = (is_input ? module->plan->inputs : module->plan->outputs).count;
    *port = (is_input ? module->inputs : module->outputs) + MIN(index, count);
    if (index < count) return CLMLC_OK;
    return clm_fail(CLMLC_ERROR_ARGUMENT, "There is no %s %zu: the model has %zu.",
                    is_input ? "input" : "output", index, count);
}

static clmlc_status check_transfer(const clmlc_module *module, const clm_port *port, size_t own,
                                   const void *data, size_t bytes) {
    if (bytes != own && bytes != port->bytes)
        return clm_fail(CLMLC_ERROR_ARGUMENT,
                        "'%.200s' has %zu bytes of %s, not %zu. Check its shape and dtype.",
                        name_of(module, port), own, module->plan->tensors[port->tensor].facts.dtype,
                        bytes);
    if (bytes) NEED(data);
    return CLMLC_OK;
}

static clmlc_status check_length(const clmlc_module *module, const clm_port *port, size_t bytes) {
    const clm_tensor *input = &module->plan->tensors[port->tensor];
    if (bytes > port->bytes)
        return clm_fail(CLMLC_ERROR_ARGUMENT,
                        "Input '%.200s' takes at most %zu bytes, not %zu. Pass no more than that, "
                        "or compile with room for more (for a plane, max_row_stride).",
                        input->facts.name, port->bytes, bytes);
    if (bytes % clm_row_bytes(input))
        return clm_fail(CLMLC_ERROR_ARGUMENT,
                        "Input '%.200s' takes whole rows of %zu bytes of %s, not %zu bytes. Check "
                        "its shape and dtype.",
                        input->facts.name, clm_row_bytes(input), input->facts.dtype, bytes);
    return CLMLC_OK;
}

static clmlc_status check_unconnected(const clmlc_module *module, const clm_port *port) {
    if (!clm_is_connected(port)) return CLMLC_OK;
    return clm_fail(CLMLC_ERROR_ARGUMENT,
                    "'%.200s' is connected to another entry. Call clmlc_disconnect first.",
                    name_of(module, port));
}

clmlc_status clm_check_span(clmlc_module *module, bool is_input, const clmlc_span *span) {
    clm_port *port = NULL;
    TRY(clm_find_port(module, is_input, span->index, &port));
    if (is_input) TRY(check_unconnected(module, port));
    bool varies = is_varying_input(module, port);
    if (varies) TRY(check_length(module, port, span->bytes));
    TRY(check_transfer(module, port, varies ? span->bytes : port->bytes, span->data, span->bytes));
    if (is_input && port->bound)
        return clm_fail(CLMLC_ERROR_ARGUMENT,
                        "Input '%.200s' is bound to a buffer. Write to that, or bind NULL first.",
                        name_of(module, port));
    return CLMLC_OK;
}

clmlc_status clmlc_set_input(clmlc_module *module, size_t index, const void *data, size_t bytes) {
    TRY(clm_check_span(module, true, &(clmlc_span){index, (void *)data, bytes}));
    TRY(clmlc_wait(module));
    clm_port *port = &module->inputs[index];
    port->has_value = false;
    port->given = bytes;
    port->reach = MAX(port->reach, bytes);
    port->is_staged = clm_stages_input(module, port);
    if (port->is_staged)
        memcpy(port->staged, data, bytes);
    else
        TRY(clm_write_input(module, port, data, module->workspace->queue, true, NULL));
    port->has_value = true;
    return CLMLC_OK;
}

static clmlc_status await_output(clmlc_module *module, const clm_port *port) {
    TRY(clmlc_wait(module));
    if (module->live->has_run && port->has_value) return CLMLC_OK;
    return clm_fail(CLMLC_ERROR_ARGUMENT,
                    "Output '%.200s' has no value yet. Run the module, and check that it succeeds.",
                    name_of(module, port));
}

clmlc_status clmlc_get_output_shape(clmlc_module *module, size_t index, uint32_t *shape,
                                    size_t rank) {
    clm_port *port = NULL;
    TRY(clm_find_port(module, false, index, &port));
    const clm_tensor *output = &module->plan->tensors[port->tensor];
    if (rank != output->facts.rank)
        return clm_fail(CLMLC_ERROR_ARGUMENT, "Output '%.200s' has %zu axes, not %zu.",
                        output->facts.name, output->facts.rank, rank);
    if (rank) NEED(shape);
    TRY(await_output(module, port));
    for (size_t axis = 0; axis < rank; axis++) shape[axis] = clm_real_extent(module, output, axis);
    return CLMLC_OK;
}

static clmlc_status read_whole(clmlc_module *module, const clm_port *port, void *data) {
    size_t bytes = port->bytes;
    if (port->is_staged)
        memcpy(data, port->staged, bytes);
    else if (bytes)
        return clm_check(cl.EnqueueReadBuffer(module->workspace->queue,
                                              module->objects[port->tensor], true, 0, bytes, data,
                                              0, NULL, NULL),
                         "read an output");
    return CLMLC_OK;
}

clmlc_status clmlc_get_output(clmlc_module *module, size_t index, void *data, size_t bytes) {
    clm_port *port = NULL;
    TRY(clm_find_port(module, false, index, &port));
    const clm_tensor *output = &module->plan->tensors[port->tensor];
    if (!output->facts.varies) {
        TRY(check_transfer(module, port, port->bytes, data, bytes));
        TRY(await_output(module, port));
        return read_whole(module, port, data);
    }
    TRY(await_output(module, port));
    size_t real = clm_real_bytes(module, output);
    TRY(check_transfer(module, port, real, data, bytes));
    unsigned char *copy = port->is_staged ? NULL : malloc(MAX(port->bytes, 1));
    if (!port->is_staged && !copy) return clm_out_of_memory();
    clmlc_status status = copy ? read_whole(module, port, copy) : CLMLC_OK;
    if (!status) clm_copy_real(module, output, copy ? copy : port->staged, data);
    if (!status && bytes > real) memset((unsigned char *)data + real, 0xFF, bytes - real);
    free(copy);
    return status;
}

typedef struct region {
    cl_mem owner;
    size_t offset, bytes;
} region;

/* Where a port's tensor would lie in a buffer, which may be a sub-buffer. */
static region region_of(cl_mem buffer, const clm_port *port) {
    region found = {NULL, 0, port->bytes};
    cl.GetMemObjectInfo(buffer, CL_MEM_SIZE, sizeof found.bytes, &found.bytes, NULL);
    found.bytes = MIN(found.bytes, port->bytes);
    cl.GetMemObjectInfo(buffer, CL_MEM_ASSOCIATED_MEMOBJECT, sizeof(cl_mem), &found.owner, NULL);
    cl.GetMemObjectInfo(buffer, CL_MEM_OFFSET, sizeof found.offset, &found.offset, NULL);
    if (!found.owner) found.owner = buffer;
    return found;
}

static bool overlap(region a, region b) {
    return a.owner == b.owner && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
}

/* Why the buffer cannot serve, or NULL. */
static const char *misfit(const clmlc_module *module, const clm_port *port, cl_mem buffer) {
    bool is_input = port->is_input;
    cl_uint type;
    cl_ulong flags;
    size_t size;
    cl_context context;
    if (cl.GetMemObjectInfo(buffer, CL_MEM_TYPE, sizeof type, &type, NULL) ||
        cl.GetMemObjectInfo(buffer, CL_MEM_FLAGS, sizeof flags, &flags, NULL) ||
        cl.GetMemObjectInfo(buffer, CL_MEM_SIZE, sizeof size, &size, NULL) ||
        cl.GetMemObjectInfo(buffer, CL_MEM_CONTEXT, sizeof context, &context, NULL) ||
        type != CL_MEM_OBJECT_BUFFER)
        return "is not a buffer";
    if (context != module->workspace->context) return "belongs to another context";
    if (size < port->bytes && !is_varying_input(module, port)) return "is too small";
    if (flags & (is_input ? CL_MEM_WRITE_ONLY : CL_MEM_READ_ONLY))
        return is_input ? "is write-only" : "is read-only";
    for (const clm_port *other = module->inputs; other < module->inputs + clm_port_count(module);
         other++)
        if (other != port && other->bound && !(is_input && other->is_input) &&
            overlap(region_of(buffer, port), region_of(other->bound, other)))
            return "would be both an output and another tensor";
    return NULL;
}

/* Kernels may read all of a tensor, so a buffer that is shorter is copied in each run. */
clmlc_status clm_attach(clmlc_module *module, clm_port *port, cl_mem buffer) {
    const clm_tensor *tensor = &module->plan->tensors[port->tensor];
    if (tensor->facts.varies) {
        port->given = buffer ? region_of(buffer, port).bytes : 0;
        port->given -= port->given % clm_row_bytes(tensor);
        port->has_value = port->is_staged = false;
    }
    if (buffer) cl.RetainMemObject(buffer);
    if (port->bound) cl.ReleaseMemObject(port->bound);
    port->bound = buffer;
    module->live->recorder.is_stale = true;
    bool is_whole = buffer && port->given == port->bytes;
    return clm_bind_tensor(module, port->tensor, is_whole ? buffer : port->own);
}

static clmlc_status bind_port(clmlc_module *module, bool is_input, size_t index, cl_mem buffer) {
    clm_port *port = NULL;
    TRY(clm_find_port(module, is_input, index, &port));
    TRY(check_unconnected(module, port));
    if (buffer == port->bound) return CLMLC_OK;
    if (!is_input && module->plan->tensors[port->tensor].facts.varies)
        return clm_fail(CLMLC_ERROR_ARGUMENT,
                        "The data sets the length of '%.200s', which a buffer cannot show. Leave "
                        "it unbound.",
                        name_of(module, port));
    const char *fault = buffer ? misfit(module, port, buffer) : NULL;
    if (fault) {
        clm_fail(CLMLC_ERROR_ARGUMENT,
                 "The memory for '%.200s' %s. Pass a buffer of its own, from the workspace's "
                 "context",
                 name_of(module, port), fault);
        if (!is_varying_input(module, port)) clm_explain(", of %zu bytes or more", port->bytes);
        clm_explain(".");
        return CLMLC_ERROR_ARGUMENT;
    }
    /* A recording holds no reference to the buffers that it uses. */
    if (module->live->recorder.queue) TRY(clmlc_wait(module));
    if (!is_input) port->has_value = false;
    return clm_attach(module, port, buffer);
}

clmlc_status clmlc_bind_input(clmlc_module *module, size_t index, cl_mem buffer) {
    return bind_port(module, true, index, buffer);
}

clmlc_status clmlc_bind_output(clmlc_module *module, size_t index, cl_mem buffer) {
    return bind_port(module, false, index, buffer);
}
