/* loads MODEL INPUT OUTPUT THREADS
 *
 * Each thread loads the model on a workspace of its own, runs it, and writes the output. It prints
 * the peak memory before and after the load. With FIRST_LOAD_ONLY, it unsets the variable that this
 * names, and loads again.
 */
#define _POSIX_C_SOURCE 200809L
#include "../../runtime/src/system.h"
#include "check.h"

static void load_and_run(void *context, size_t index) {
    (void)index;
    char **words = context;
    clmlc_workspace *workspace;
    clmlc_model *model;
    clmlc_module *module;
    clm_bytes input;
    CHECK(clm_read_file(words[2], &input));
    OK(clmlc_workspace_create(NULL, &workspace));
    OK(clmlc_model_open(words[1], &model));
    unsigned long long foretold = clmlc_model_peak_memory(model, workspace);
    OK(clmlc_module_load(workspace, model, &module));
    if (getenv("FIRST_LOAD_ONLY")) {
        clmlc_module_release(module);
        unsetenv(getenv("FIRST_LOAD_ONLY"));
        OK(clmlc_module_load(workspace, model, &module));
    }
    printf("%llu %llu\n", foretold, (unsigned long long)clmlc_model_peak_memory(model, workspace));

    size_t bytes = clmlc_model_output(model, 0)->bytes;
    unsigned char *output = malloc(bytes);
    OK(clmlc_set_input(module, 0, input.data, input.size));
    OK(clmlc_run(module));
    OK(clmlc_get_output(module, 0, output, bytes));
    CHECK(clm_replace_file(words[3], &(clm_bytes){output, bytes}, 1));
    clmlc_module_release(module);
    clmlc_model_release(model);
    clmlc_workspace_release(workspace);
    free(output);
    free((void *)input.data);
}

int main(int count, char **words) {
    CHECK(count == 5);
    /* A driver starts up on one thread. */
    clmlc_workspace *first;
    OK(clmlc_workspace_create(NULL, &first));
    size_t threads = strtoul(words[4], NULL, 10);
    clm_parallel_for(threads, threads, load_and_run, words);
    clmlc_workspace_release(first);
    return 0;
}
