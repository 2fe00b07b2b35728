/* Takes away all that a module was made from, and prints its profile's rows after each loss.
 *
 *     lifetimes MODEL INPUT OUTPUT
 *
 * It overwrites MODEL.
 */
#define _POSIX_C_SOURCE 200809L
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../../runtime/src/system.h"
#include "check.h"

static const char *path;
static clm_bytes file, input, output;
static clmlc_workspace *workspace;
static clmlc_model *model;

static void still_works(clmlc_module *module) {
    static unsigned char result[1 << 16];
    CHECK(clmlc_set_input(module, 0, result, 1) && strstr(clmlc_last_error(), "'x0' has"));
    CHECK(strstr(clmlc_last_error(), "bytes of float32"));
    OK(clmlc_set_recording(module, true, NULL));
    OK(clmlc_set_input(module, 0, input.data, input.size));
    OK(clmlc_run(module));
    OK(clmlc_get_output(module, 0, result, output.size));
    CHECK(!memcmp(result, output.data, output.size));
    const clmlc_step_time *rows;
    size_t count;
    OK(clmlc_profile(module, &rows, &count));
    for (size_t i = 0; i < count; i++) printf("%s%c", rows[i].name, i + 1 < count ? ' ' : '\n');
}

static clmlc_module *load(void) {
    clmlc_module *module;
    OK(clmlc_module_load(workspace, model, &module));
    return module;
}

/* In place, as `cp` does. */
static void overwrite(const unsigned char *data, size_t size) {
    FILE *stream = fopen(path, "wb");
    CHECK(stream && fwrite(data, 1, size, stream) == size && !fclose(stream));
}

static void spoil(clmlc_module *module, const unsigned char *data, size_t size) {
    clmlc_module *late;
    overwrite(data, size);
    still_works(module);
    CHECK(!strcmp(clmlc_model_input(model, 0)->name, "x0"));
    CHECK(clmlc_module_load(workspace, model, &late) == CLMLC_ERROR_ARTIFACT && !late);
    CHECK(strstr(clmlc_last_error(), "m.clmlc has changed"));
}

static void with_a_changing_file(void) {
    OK(clmlc_model_open(path, &model));
    clmlc_module *module = load();
    unsigned char *other = calloc(2, file.size);
    spoil(module, other, 0);
    spoil(module, other, 2 * file.size);
    spoil(module, file.data, file.size / 2);
    /* From the header, through the tables, weights and sources, to the last padding. */
    for (size_t part = 0; part <= 16; part++) {
        ((unsigned char *)memcpy(other, file.data, file.size))[(file.size - 1) * part / 16] ^= 1;
        spoil(module, other, file.size);
    }
    clmlc_module_release(module);

    /* The same bytes again, and then another file under the name, change nothing. */
    overwrite(file.data, file.size);
    CHECK(clm_replace_file(path, &(clm_bytes){other, 100}, 1));
    still_works(module = load());
    clmlc_model_release(model);
    still_works(module);
    clmlc_module_release(module);
    free(other);
}

static void is_refused_in_a_child(clmlc_module *module) {
    pid_t child = fork();
    if (!child) {
        clmlc_workspace *own;
        bool refused = clmlc_set_input(module, 0, input.data, input.size) && clmlc_start(module) &&
                       clmlc_run(module) && clmlc_workspace_create(NULL, &own) &&
                       strstr(clmlc_last_error(), "was forked");
        clmlc_module_release(module);
        _exit(!refused);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && !status);
}

static void release_one(void *modules, size_t index) {
    clmlc_module_release(((clmlc_module **)modules)[index]);
}

static void released_out_of_order(void) {
    void *data = memcpy(malloc(file.size), file.data, file.size);
    OK(clmlc_model_from_memory(data, file.size, &model));
    clmlc_module *modules[] = {load(), load(), load()};
    free(data);
    clmlc_workspace_release(workspace);
    clmlc_model_release(model);
    clmlc_module_release(modules[2]);
    is_refused_in_a_child(modules[0]);
    still_works(modules[0]);
    still_works(modules[1]);
    OK(clmlc_start(modules[0]));
    clm_parallel_for(2, 2, release_one, modules);
}

int main(int count, char **words) {
    CHECK(count == 4 && clm_read_file(path = words[1], &file));
    CHECK(clm_read_file(words[2], &input) && clm_read_file(words[3], &output));
    OK(clmlc_workspace_create(NULL, &workspace));
    with_a_changing_file();
    released_out_of_order();
    return 0;
}
