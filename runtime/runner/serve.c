/* Answers clmlc/runtime/remote/session.py over stdin and stdout, until stdin ends.
 *
 * link.c carries the messages, which are in the primitives of the file format. A request starts
 * with a u32 command. A reply starts with a u32 status, and a text if that is not 0. The runner is
 * built from the client's own sources, so the protocol has no versions.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runner.h"

enum { DESCRIBE, LOAD, RUN, PROFILE, BENCHMARK, TIMELINES, PLAIN_TIMELINES };

typedef struct loaded {
    uint32_t id;
    job job;
    struct loaded *next;
} loaded;

static struct {
    clmlc_options options;
    clmlc_workspace *workspace;
    loaded *modules;
    /* The last bytes sent for each position, which serve any module until they change. */
    clm_bytes *inputs;
    size_t input_count;
    FILE *reply;
} server;

static void put_number(uint64_t value, int bytes) {
    for (int i = 0; i < bytes; i++) fputc((int)(value >> 8 * i & 255), server.reply);
}

static void put_u32(uint64_t value) { put_number(value, 4); }
static void put_u64(uint64_t value) { put_number(value, 8); }
static void put_time(double milliseconds) { put_u64((uint64_t)(milliseconds * 1e6 + 0.5)); }

static void put_text(const char *text) {
    if (!text) text = "";
    put_u32(strlen(text));
    fwrite(text, 1, strlen(text) + 1, server.reply);
}

static clmlc_status well_formed(const clm_reader *request) {
    if (!request->fault) return CLMLC_OK;
    return clm_fail(CLMLC_ERROR_ARGUMENT, "The runner got a bad request: %s.", request->fault);
}

static clmlc_status describe(void) {
    const clm_device *inner = &server.workspace->device;
    const clmlc_device *device = &inner->facts;
    const char *texts[] = {device->name, device->platform, device->driver, device->kind,
                           device->extensions};
    uint64_t numbers[] = {device->adreno_model,   device->compute_units,
                          device->max_work_group, device->local_bytes,
                          device->max_image_side, device->max_allocation,
                          device->memory_bytes,   inner->base_alignment_bits,
                          inner->pitch_alignment, inner->image_base_alignment};
    for (size_t i = 0; i < COUNT(texts); i++) put_text(texts[i]);
    for (size_t i = 0; i < COUNT(numbers); i++) put_u64(numbers[i]);
    return CLMLC_OK;
}

/* A piece is: u64 size, text name (empty if it is not to be stored), u32 checksum, u32 attached,
 * and its bytes if they are attached. Replies, for each, whether it is still missing. */
static bool assemble(clm_reader *request, unsigned char *file, size_t size) {
    bool whole = true;
    for (uint32_t left = clm_count(request, 8); left && !request->fault; left--) {
        uint64_t bytes = clm_u64(request);
        const char *name = clm_text(request);
        uint32_t checksum = clm_u32(request), is_attached = clm_u32(request);
        if (bytes > size) clm_refuse(request, "its pieces exceed the file");
        clm_bytes attached = clm_take(request, is_attached ? bytes : 0);
        if (request->fault) break;
        if (attached.size) memcpy(file, attached.data, attached.size);
        if (attached.size && *name) store_write(name, attached);
        bool present = is_attached || store_read(name, checksum, file, (size_t)bytes);
        put_u32(!present);
        whole &= present;
        file += bytes;
        size -= (size_t)bytes;
    }
    if (size) clm_refuse(request, "its pieces do not fill the file");
    return whole && !request->fault;
}

static void discard(loaded *module) {
    job_release(&module->job);
    free(module);
}

/* Loads nothing while a piece is missing: the client then asks again, with those attached. */
static clmlc_status load(clm_reader *request) {
    loaded *module = calloc(1, sizeof *module);
    if (!module) return clm_out_of_memory();
    module->id = clm_u32(request);
    size_t size = (size_t)clm_u64(request);
    unsigned char *file = malloc(MAX(size, 1));
    bool whole = file && assemble(request, file, size);
    clmlc_status status = file ? well_formed(request) : clm_out_of_memory();
    if (whole) status = clmlc_model_from_memory(file, size, &module->job.model);
    if (whole && !status) status = job_load(&module->job, server.workspace);
    free(file);
    if (status || !whole) {
        discard(module);
        return status;
    }
    module->next = server.modules;
    server.modules = module;
    put_text(clmlc_module_clml(module->job.module));
    put_text(clmlc_module_warning(module->job.module));
    put_u32(module->job.module->arena != NULL);
    return CLMLC_OK;
}

static loaded **find(uint32_t id) {
    loaded **link = &server.modules;
    while (*link && (*link)->id != id) link = &(*link)->next;
    return link;
}

static void release(uint32_t id) {
    loaded **link = find(id), *module = *link;
    if (!module) return;
    *link = module->next;
    discard(module);
}

/* Each input is a u32 that says whether it changed, and if so a u64 size and the bytes. */
static clmlc_status receive_inputs(clm_reader *request, job *self) {
    if (self->input_count > server.input_count) {
        clm_bytes *more = realloc(server.inputs, self->input_count * sizeof *more);
        if (!more) return clm_out_of_memory();
        while (server.input_count < self->input_count) more[server.input_count++] = (clm_bytes){0};
        server.inputs = more;
    }
    for (size_t i = 0; i < self->input_count; i++) {
        if (clm_u32(request)) {
            clm_bytes sent = clm_take(request, clm_u64(request));
            unsigned char *copy = realloc((void *)server.inputs[i].data, MAX(sent.size, 1));
            if (!copy) return clm_out_of_memory();
            server.inputs[i] = (clm_bytes){memcpy(copy, sent.data, sent.size), sent.size};
        }
        self->inputs[i] = server.inputs[i];
    }
    return well_formed(request);
}

/* For each: its shape, and its bytes. */
static void put_outputs(const job *self) {
    for (size_t i = 0; i < self->output_count; i++) {
        const clm_tensor *output = job_output(self, i);
        put_u32(output->facts.rank);
        for (size_t axis = 0; axis < output->facts.rank; axis++)
            put_u32(clm_real_extent(self->module, output, axis));
        fwrite(self->outputs[i], 1, job_output_bytes(self, i), server.reply);
    }
}

static clmlc_status profile(job *self, bool with_outputs) {
    const clmlc_step_time *rows;
    size_t count;
    TRY(job_set_inputs(self));
    TRY(clmlc_profile(self->module, &rows, &count));
    put_u32(count);
    for (size_t i = 0; i < count; i++) put_time(rows[i].milliseconds);
    if (!with_outputs) return CLMLC_OK;
    TRY(job_get_outputs(self));
    put_outputs(self);
    return CLMLC_OK;
}

static clmlc_status benchmark(job *self, uint32_t runs) {
    timing result;
    TRY(job_time(self, runs, &result));
    put_u32(result.runs);
    put_time(result.median_ms);
    put_time(result.min_ms);
    put_time(result.max_ms);
    return CLMLC_OK;
}

/* For each run: two times on the host, and a list of spans. */
static clmlc_status timelines(job *self, uint32_t runs, bool with_events) {
    const clmlc_step_time *rows;
    size_t count;
    TRY(job_set_inputs(self));
    TRY(clmlc_profile(self->module, &rows, &count));
    count = with_events ? self->input_count + count + self->output_count : 0;
    timeline run = {.count = count, .spans = calloc(count + 1, sizeof(span))};
    clmlc_status status = run.spans ? CLMLC_OK : clm_out_of_memory();
    while (!status && runs-- && !(status = job_timeline(self, &run))) {
        link_note_run();
        put_time(run.wall_ms);
        put_time(run.launching_ms);
        put_u32(count);
        for (size_t i = 0; i < count; i++) {
            put_u64(run.spans[i].start);
            put_u64(run.spans[i].end);
        }
    }
    free(run.spans);
    return status;
}

static clmlc_status answer(clm_reader *request) {
    uint32_t command = clm_u32(request);
    /* Every request first names the modules that the client has dropped. */
    for (uint32_t left = clm_count(request, 4); left; left--) release(clm_u32(request));
    TRY(well_formed(request));
    if (!server.workspace) TRY(clmlc_workspace_create(&server.options, &server.workspace));
    if (command == DESCRIBE) return describe();
    if (command == LOAD) return load(request);

    loaded *module = *find(clm_u32(request));
    uint32_t argument = clm_u32(request);
    if (!module) clm_refuse(request, "its module is not loaded");
    if (command > PLAIN_TIMELINES) clm_refuse(request, "its command is unknown");
    TRY(well_formed(request));
    TRY(receive_inputs(request, &module->job));
    if (command == PROFILE) return profile(&module->job, argument);
    if (command == BENCHMARK) return benchmark(&module->job, argument);
    if (command >= TIMELINES) return timelines(&module->job, argument, command == TIMELINES);
    TRY(job_run(&module->job));
    put_outputs(&module->job);
    return CLMLC_OK;
}

static bool send_reply(clm_reader *request) {
    char *reply = NULL;
    size_t size = 0;
    if (!(server.reply = open_memstream(&reply, &size))) return false;
    clmlc_status status = answer(request);
    if ((fflush(server.reply) || ferror(server.reply)) && !status) status = clm_out_of_memory();
    if (status) {
        /* The message replaces what was written. */
        rewind(server.reply);
        put_text(clmlc_last_error());
    }
    bool sent = !fclose(server.reply) && link_reply(status, (clm_bytes){(void *)reply, size});
    free(reply);
    return sent;
}

int serve(const clmlc_options *options, bool as_text) {
    server.options = *options;
    server.options.on_build = link_note_build;
    unsetenv("CLML_PROFILING"); /* The client prints the table. */
    bool is_open = link_open(as_text);
    for (clm_bytes request; is_open && (is_open = link_receive(&request)) && request.data;) {
        is_open = send_reply(&(clm_reader){request, NULL});
        free((void *)request.data);
    }
    while (server.modules) release(server.modules->id);
    clmlc_workspace_release(server.workspace);
    return is_open ? EXIT_SUCCESS : EXIT_FAILURE;
}
