/* Entries, state and attachments, through the public header alone. It needs the Qualcomm layer.
 *
 *     entries MODEL [FRAMES]
 *
 * It prints the peak memory and the CLML in use, and without FRAMES does no more. It empties MODEL.
 * The entries: `feed`, at two shapes, takes a frame into the state `h` and picks one element of it;
 * `read` gives -h; `add` adds h to `total`; `count` gives -n and adds 1 to `n`.
 */
#define _POSIX_C_SOURCE 200809L
#include "check.h"

#define REFUSED(call, words) GIVES(call, CLMLC_ERROR_ARGUMENT, words)
#define HAS_CHANGED(call) GIVES(call, CLMLC_ERROR_ARTIFACT, "has changed")
#define IS_LOST(call, name) GIVES(call, CLMLC_ERROR_STATE, "State '" name "' was lost")
#define LOSES_H(call, status) GIVES(call, status, "is lost: 'h'. Call clmlc_reset_state")

enum { H, TOTAL, N };
enum { WIDTH = 5, FRAMES = 6 };

typedef float vector[WIDTH];

/* Each is for the other shape than the last, and has the h that it leads to. */
static struct {
    float pixels[WIDTH * 9 * 4];
    vector h;
} frames[FRAMES];
static const vector first_h = {0.5f, -0.25f, 1, 0.125f, -2}, zeros;
static clmlc_module *module, *feeds[2], *reader, *adder, *counter;

static bool is_near(const float *found, const float *expected, size_t count, float factor) {
    for (size_t i = 0; i < count; i++) {
        float error = found[i] - factor * expected[i];
        if (!(error < 2e-5f && error > -2e-5f)) return false;
    }
    return true;
}

static bool holds(size_t state, const vector expected, float factor) {
    vector found;
    OK(clmlc_get_state(counter, state, found, sizeof found));
    return is_near(found, expected, WIDTH, factor);
}

static bool gives(clmlc_module *entry, const float *expected, size_t count, float factor) {
    vector found;
    OK(clmlc_get_output(entry, 0, found, count * sizeof *found));
    return is_near(found, expected, count, factor);
}

static bool has_counted(float runs) { return holds(N, (vector){1, 1, 1, 1, 1}, runs); }

static clmlc_module *fed(int frame, int64_t pick) {
    clmlc_module *entry = feeds[frame % 2];
    OK(clmlc_set_input(entry, 0, frames[frame].pixels, sizeof frames->pixels));
    OK(clmlc_set_input(entry, 1, &pick, sizeof pick));
    return entry;
}

static void describes_itself(const clmlc_model *model) {
    const clmlc_entry *second = clmlc_model_entry(model, 1), *add = clmlc_model_entry(model, 3);
    CHECK(!strcmp(second->name, "feed/1x5x4x9") && !clmlc_model_entry(model, 5));
    CHECK(second->input_count == 2 && second->inputs[0].shape[3] == 9);
    CHECK(!strcmp(second->inputs[1].dtype, "int64") && clmlc_model_input(model, 0)->shape[3] == 4);
    CHECK(second->output_count == 1 && second->outputs->bytes == sizeof(float));
    CHECK(!strcmp(add->name, "add") && !add->input_count && !add->output_count);
    const clmlc_tensor *total = clmlc_model_state(model, TOTAL);
    CHECK(!strcmp(total->name, "total") && total->rank == 4 && total->bytes == sizeof(vector));
    CHECK(!clmlc_model_state(model, 3));
}

static void flip_a_bit_of(const char *path, const void *content, size_t bytes) {
    unsigned char block[64];
    FILE *file = fopen(path, "r+b");
    do CHECK(fread(block, sizeof block, 1, file));
    while (memcmp(block + 1, (const char *)content + 1, bytes - 1));
    CHECK(!fseek(file, -(long)sizeof block, SEEK_CUR) && fputc(*block ^ 1, file) != EOF);
    CHECK(!fclose(file));
}

static void sees_a_change(clmlc_workspace *workspace, const clmlc_model *model, const char *path) {
    const void *data;
    size_t bytes;
    clmlc_module *late;
    flip_a_bit_of(path, first_h, sizeof first_h);
    HAS_CHANGED(clmlc_module_load(workspace, model, &late));
    flip_a_bit_of(path, first_h, sizeof first_h);
    flip_a_bit_of(path, "cat\0dog", 7);
    HAS_CHANGED(clmlc_model_attachment(model, "labels", &data, &bytes));
    flip_a_bit_of(path, "cat\0dog", 7);
}

static void outlives_its_file(clmlc_model *model, const char *path) {
    const void *labels, *data;
    size_t bytes;
    REFUSED(clmlc_model_attachment(model, "label", &data, &bytes), "has 'labels', 'nought'.");
    OK(clmlc_model_attachment(model, "labels", &labels, &bytes));
    CHECK(!fclose(fopen(path, "wb")));
    HAS_CHANGED(clmlc_model_attachment(model, "nought", &data, &bytes));
    OK(clmlc_model_attachment(model, "labels", &data, &bytes));
    CHECK(data == labels && bytes == 7 && !memcmp(labels, "cat\0dog", 8));
    clmlc_model_release(model);
}

static clmlc_module *entry_named(const char *name) {
    clmlc_module *entry;
    OK(clmlc_module_entry(module, name, &entry));
    clmlc_module_release(entry);
    return entry;
}

static void wrong_calls_lose_nothing(void) {
    clmlc_module *entry;
    vector values = {0};
    REFUSED(clmlc_module_entry(reader, "feed", &entry), "'feed/1x5x4x9', 'read', 'add', 'count'.");
    REFUSED(clmlc_get_state(module, 3, values, sizeof values), "no state 3: the model has 3");
    REFUSED(clmlc_set_state(module, H, values, 4), "'h' has 20 bytes of float32, not 4");
    REFUSED(clmlc_set_state(module, H, NULL, sizeof values), "NULL");
    REFUSED(clmlc_reset_state(NULL), "NULL");
    REFUSED(clmlc_run(module), "is missing");
    CHECK(holds(H, first_h, 1) && holds(TOTAL, zeros, 1));
}

static void streams(void) {
    vector total = {0}, paused;
    const clmlc_step_time *rows;
    size_t count;
    OK(clmlc_reset_state(reader));
    for (int frame = 0; frame < FRAMES; frame++) {
        const float *h = frames[frame].h;
        clmlc_module *feed = fed(frame, frame % WIDTH);
        /* The module is its first entry. */
        OK(clmlc_start(frame % 2 ? feed : module));
        OK(clmlc_start(adder));
        OK(frame < 3 ? clmlc_run(reader) : clmlc_profile(reader, &rows, &count));
        CHECK(gives(reader, h, WIDTH, -1) && gives(feed, h + frame % WIDTH, 1, 1));
        for (int i = 0; i < WIDTH; i++) total[i] += h[i];
        if (frame == 2) OK(clmlc_get_state(module, H, paused, sizeof paused));
    }
    CHECK(holds(TOTAL, total, 1));
    OK(clmlc_set_state(adder, H, paused, sizeof paused));
    /* Both shapes are in flight on the same temporaries. */
    clmlc_module *both[] = {fed(3, 0), fed(4, 0)};
    OK(clmlc_start(both[0]));
    OK(clmlc_start(both[1]));
    CHECK(gives(both[0], frames[3].h, 1, 1) && holds(H, frames[4].h, 1));
}

static void more_runs_than_fit_in_flight(void) {
    OK(clmlc_reset_state(module));
    for (int run = 0; run < 100; run++) {
        OK(clmlc_start(adder));
        OK(clmlc_start(counter));
    }
    CHECK(holds(TOTAL, first_h, 100) && has_counted(100));
}

static void a_fault_loses_what_the_entry_writes(void) {
    vector values;
    OK(clmlc_reset_state(module));
    OK(clmlc_run(adder));
    LOSES_H(clmlc_run(fed(0, WIDTH)), CLMLC_ERROR_RUN);
    CHECK(strstr(clmlc_last_error(), "'pick'"));
    IS_LOST(clmlc_get_state(module, H, values, sizeof values), "h");
    IS_LOST(clmlc_run(fed(1, 0)), "h");
    IS_LOST(clmlc_start(reader), "h");
    IS_LOST(clmlc_run(adder), "h");
    OK(clmlc_run(counter));
    CHECK(holds(TOTAL, first_h, 1) && has_counted(1));
    OK(clmlc_set_state(module, H, frames[1].h, sizeof values));
    OK(clmlc_run(fed(2, 0)));
    CHECK(holds(H, frames[2].h, 1));
}

static void a_fault_reaches_the_runs_behind_it(void) {
    vector values;
    OK(clmlc_reset_state(module));
    clmlc_module *bad = fed(0, -WIDTH - 1);
    OK(clmlc_start(reader));
    OK(clmlc_start(bad));
    OK(clmlc_start(adder));
    OK(clmlc_start(bad));
    OK(clmlc_run(counter));
    CHECK(gives(reader, first_h, WIDTH, -1) && has_counted(1));
    IS_LOST(clmlc_get_state(counter, TOTAL, values, sizeof values), "total");
    IS_LOST(clmlc_wait(adder), "h");
    CHECK(strstr(clmlc_last_error(), "is lost: 'total'"));
    LOSES_H(clmlc_start(bad), CLMLC_ERROR_RUN);
    OK(clmlc_wait(bad));

    OK(clmlc_reset_state(module));
    OK(clmlc_start(bad));
    IS_LOST(clmlc_run(reader), "h");
    REFUSED(clmlc_get_output(reader, 0, values, sizeof values), "no value yet");
    /* A reset elsewhere does not hide the failure, which then claims no loss. */
    OK(clmlc_reset_state(reader));
    GIVES(clmlc_wait(bad), CLMLC_ERROR_RUN, "'pick'");
    CHECK(!strstr(clmlc_last_error(), "lost") && holds(H, first_h, 1));
}

static void so_does_an_error_of_the_device(void) {
    vector values;
    OK(clmlc_start(adder));
    clmlc_module *feed = fed(0, 0);
    setenv("LAYER_FAULT", "launch", 1);
    LOSES_H(clmlc_start(feed), CLMLC_ERROR_DEVICE);
    IS_LOST(clmlc_run(reader), "h");
    CHECK(holds(TOTAL, first_h, 1));
    for (int is_started = 0; is_started < 2; is_started++) {
        OK(clmlc_reset_state(module));
        setenv("LAYER_FAULT", "wait", 1);
        if (is_started) OK(clmlc_start(feed));
        LOSES_H(is_started ? clmlc_wait(feed) : clmlc_run(feed), CLMLC_ERROR_DEVICE);
        GIVES(clmlc_set_state(module, N, zeros, sizeof zeros), CLMLC_ERROR_DEVICE, "now lost");
        setenv("LAYER_FAULT", "", 1);
        IS_LOST(clmlc_get_state(module, H, values, sizeof values), "h");
        IS_LOST(clmlc_run(counter), "n");
    }
}

int main(int count, char **words) {
    clmlc_workspace *workspace;
    clmlc_model *model;
    clmlc_module *other;
    CHECK(count > 1);
    OK(clmlc_workspace_create(NULL, &workspace));
    OK(clmlc_model_open(words[1], &model));
    OK(clmlc_module_load(workspace, model, &module));
    printf("%llu %s\n", (unsigned long long)clmlc_model_peak_memory(model, workspace),
           clmlc_module_clml(module) ? "CLML" : "kernels");
    if (count == 2) return 0;
    FILE *file = fopen(words[2], "rb");
    CHECK(file && fread(frames, sizeof frames, 1, file) && !fclose(file));
    OK(clmlc_module_load(workspace, model, &other));
    sees_a_change(workspace, model, words[1]);
    clmlc_workspace_release(workspace);
    describes_itself(model);
    outlives_its_file(model, words[1]);

    clmlc_module *all[] = {feeds[0] = entry_named("feed/1x5x9x4"),
                           feeds[1] = entry_named("feed/1x5x4x9"), reader = entry_named("read"),
                           adder = entry_named("add"), counter = entry_named("count")};
    wrong_calls_lose_nothing();
    for (int records = 2; records--;) {
        for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
            bool active;
            OK(clmlc_set_recording(all[i], records, &active));
            CHECK(active == records);
        }
        streams();
        more_runs_than_fit_in_flight();
        a_fault_loses_what_the_entry_writes();
        a_fault_reaches_the_runs_behind_it();
    }
    so_does_an_error_of_the_device();

    vector untouched;
    OK(clmlc_get_state(other, H, untouched, sizeof untouched));
    CHECK(is_near(untouched, first_h, WIDTH, 1));
    clmlc_module_release(other);
    OK(clmlc_reset_state(module));
    OK(clmlc_start(counter));
    clmlc_module_release(module);
    return 0;
}
