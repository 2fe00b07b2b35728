/* Answers clmlc/runtime/remote/session.py over stdin and stdout, until stdin ends.
 *
 * link.c carries the messages, which are in the primitives of the file format. A request starts
 * with a u32 command. A reply starts with a u32 status, and a text if that is not 0. The runner is
 * built from the client's own sources, so the protocol has no versions.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runner.h"

enum { DESCRIBE, OFFER, WRITE, LOAD, GET_STATE, SET_STATE };
/* These are for an entry. */
enum { RUN = SET_STATE + 1, PROFILED_RUN, PROFILE, BENCHMARK, TIMELINES, PLAIN_TIMELINES };

typedef struct loaded {
    uint32_t id;
    clmlc_module *module;
    int claim; /* That of its delivery. */
    struct loaded *next;
    size_t job_count;
    job jobs[]; /* One for each entry, opened on first use. */
} loaded;

static struct {
    clmlc_options options;
    clmlc_workspace *workspace;
    delivery delivery;
    loaded *modules;
    /* The last bytes sent for each position, which serve any module until they change. */
    clm_bytes *inputs;
    size_t input_count;
    FILE *reply;
    clm_bytes tail; /* Follows the reply, which would need several times its size to hold it. */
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

/* A u64 size, a u32 that says whether the stored file is suspect, and the list of pieces to the end
 * of the request. Replies with a byte for each piece, which says whether it is missing. */
static clmlc_status take_offer(clm_reader *request) {
    uint64_t size = clm_u64(request);
    bool is_suspect = clm_u32(request);
    offer offered;
    TRY(well_formed(request));
    if (!pieces_parse(request->left, &offered)) return clm_out_of_memory();
    offered.size = size;
    clmlc_status status = delivery_begin(&server.delivery, &offered, is_suspect);
    for (size_t i = 0; i < offered.count; i++) put_number(!offered.pieces[i].is_present, 1);
    free(offered.pieces);
    return status;
}

/* Each piece is a u64 offset, a u32 size and the bytes. */
static clmlc_status take_pieces(clm_reader *request) {
    while (request->left.size) {
        uint64_t offset = clm_u64(request);
        clm_bytes content = clm_take(request, clm_u32(request));
        TRY(well_formed(request));
        TRY(delivery_write(&server.delivery, offset, content));
    }
    return CLMLC_OK;
}

/* A client on this machine may name its own file instead of a delivery, by header and path. */
static clmlc_status open_model(clm_reader *request, clmlc_model **model) {
    if (!request->left.size) return delivery_open(&server.delivery, model);
    clm_bytes header = clm_take(request, CLM_HEADER_BYTES);
    const char *path = clm_text(request);
    TRY(well_formed(request));
    TRY(clmlc_model_open(path, model));
    if (!memcmp((*model)->header, header.data, header.size)) return CLMLC_OK;
    return clm_fail(CLMLC_ERROR_ARTIFACT, "%s has changed since it was opened.", path);
}

static clmlc_status keep(uint32_t id, clmlc_module *module) {
    size_t entries = module->shared->model->entry_count;
    loaded *kept = calloc(1, sizeof *kept + entries * sizeof(job));
    if (!kept) {
        clmlc_module_release(module);
        return clm_out_of_memory();
    }
    *kept = (loaded){id, module, server.delivery.claim, server.modules, entries};
    server.delivery.claim = -1;
    server.modules = kept;
    put_text(clmlc_module_clml(module));
    put_text(clmlc_module_warning(module));
    put_u32(module->arena != NULL);
    return CLMLC_OK;
}

static clmlc_status load(clm_reader *request) {
    uint32_t id = clm_u32(request);
    clmlc_model *model = NULL;
    clmlc_module *module = NULL;
    TRY(well_formed(request));
    clmlc_status status = open_model(request, &model);
    link_note_work();
    if (!status) status = clmlc_module_load(server.workspace, model, &module);
    clmlc_model_release(model);
    return status ? status : keep(id, module);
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
    for (size_t i = 0; i < module->job_count; i++) job_release(&module->jobs[i]);
    clmlc_module_release(module->module);
    if (module->claim >= 0) close(module->claim);
    free(module);
}

/* Takes a u32 index of the model's state. */
static size_t state_bytes(clm_reader *request, const clmlc_module *module, uint32_t *index) {
    const clmlc_tensor *state = clmlc_model_state(module->shared->model, *index = clm_u32(request));
    if (!state) clm_refuse(request, "its state is unknown");
    return state ? state->bytes : 0;
}

/* The indices fill the request. Replies with the bytes of each. */
static clmlc_status get_state(clm_reader *request, clmlc_module *module) {
    clm_reader again = *request;
    uint32_t index;
    size_t total = 0;
    while (request->left.size && !request->fault) total += state_bytes(request, module, &index);
    TRY(well_formed(request));
    unsigned char *next = malloc(MAX(total, 1));
    if (!next) return clm_out_of_memory();
    server.tail = (clm_bytes){next, total};
    while (again.left.size) {
        size_t bytes = state_bytes(&again, module, &index);
        TRY(clmlc_get_state(module, index, next, bytes));
        next += bytes;
    }
    return CLMLC_OK;
}

/* For each: its index, and a u32 that is 0 for its initial value, or else 1 and the bytes. */
static clmlc_status set_state(clm_reader *request, clmlc_module *module) {
    while (request->left.size) {
        uint32_t index;
        size_t bytes = state_bytes(request, module, &index);
        const void *data = clm_u32(request) ? clm_take(request, bytes).data : NULL;
        TRY(well_formed(request));
        if (!data) data = module->shared->state[index].initial;
        void *zeros = data ? NULL : calloc(MAX(bytes, 1), 1);
        if (!data && !zeros) return clm_out_of_memory();
        clmlc_status status = clmlc_set_state(module, index, data ? data : zeros, bytes);
        free(zeros);
        TRY(status);
    }
    return CLMLC_OK;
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
    TRY(job_profile(self, &rows, &count));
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
    TRY(job_profile(self, &rows, &count));
    count = with_events ? self->input_count + count + self->output_count : 0;
    timeline run = {.count = count, .spans = calloc(count + 1, sizeof(span))};
    clmlc_status status = run.spans ? CLMLC_OK : clm_out_of_memory();
    while (!status && runs-- && !(status = job_timeline(self, &run))) {
        link_note_work();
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

static clmlc_status measure(job *self, uint32_t command, uint32_t runs) {
    TRY(job_save_state(self));
    if (command == PROFILE) return profile(self, false);
    if (command == BENCHMARK) return benchmark(self, runs);
    return timelines(self, runs, command == TIMELINES);
}

/* A u32 index of the entry, a u32 number of runs, and the inputs. */
static clmlc_status use_entry(clm_reader *request, loaded *module, uint32_t command) {
    uint32_t index = clm_u32(request), runs = clm_u32(request);
    const clmlc_entry *entry = clmlc_model_entry(module->module->shared->model, index);
    if (!entry) clm_refuse(request, "its entry is unknown");
    TRY(well_formed(request));
    job *self = &module->jobs[index];
    clmlc_status status = self->module ? CLMLC_OK : job_open(self, module->module, entry->name);
    if (status) job_release(self);
    TRY(status);
    TRY(receive_inputs(request, self));
    if (command == PROFILED_RUN) return profile(self, true);
    if (command == RUN) {
        TRY(job_run(self));
        put_outputs(self);
        return CLMLC_OK;
    }
    status = measure(self, command, runs);
    job_forget_state(self);
    return status;
}

static clmlc_status answer(clm_reader *request, uint32_t command) {
    /* Every request first names the modules that the client has dropped. */
    for (uint32_t left = clm_count(request, 4); left; left--) release(clm_u32(request));
    if (command > PLAIN_TIMELINES) clm_refuse(request, "its command is unknown");
    TRY(well_formed(request));
    if (!server.workspace) TRY(clmlc_workspace_create(&server.options, &server.workspace));
    if (command == DESCRIBE) return describe();
    if (command == OFFER) return take_offer(request);
    if (command == WRITE) return take_pieces(request);
    if (command == LOAD) return load(request);

    loaded *module = *find(clm_u32(request));
    if (!module) clm_refuse(request, "its module is not loaded");
    TRY(well_formed(request));
    if (command == GET_STATE) return get_state(request, module->module);
    if (command == SET_STATE) return set_state(request, module->module);
    return use_entry(request, module, command);
}

static bool send_reply(clm_reader *request) {
    char *reply = NULL;
    size_t size = 0;
    if (!(server.reply = open_memstream(&reply, &size))) return false;
    uint32_t command = clm_u32(request);
    clmlc_status status = answer(request, command);
    if (command != OFFER && command != WRITE) delivery_end(&server.delivery);
    if ((fflush(server.reply) || ferror(server.reply)) && !status) status = clm_out_of_memory();
    if (status) {
        /* The message replaces what was written. */
        rewind(server.reply);
        put_text(clmlc_last_error());
    }
    bool sent = !fclose(server.reply) && link_reply(status, (clm_bytes){(void *)reply, size},
                                                    status ? (clm_bytes){0} : server.tail);
    free(reply);
    free((void *)server.tail.data);
    server.tail = (clm_bytes){0};
    return sent;
}

int serve(const clmlc_options *options, bool as_text) {
    server.options = *options;
    server.options.on_build = link_note_build;
    server.delivery = NO_DELIVERY;
    signal(SIGXFSZ, SIG_IGN); /* The write fails instead. */
    unsetenv("CLML_PROFILING"); /* The client prints the table. */
    bool is_open = link_open(as_text);
    for (clm_bytes request; is_open && (is_open = link_receive(&request)) && request.data;) {
        is_open = send_reply(&(clm_reader){request, NULL});
        free((void *)request.data);
    }
    delivery_end(&server.delivery);
    while (server.modules) release(server.modules->id);
    clmlc_workspace_release(server.workspace);
    return is_open ? EXIT_SUCCESS : EXIT_FAILURE;
}
