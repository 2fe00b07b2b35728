/* Runs that fail, and an output whose length varies.
 *
 *     status MODEL
 *
 * The model picks three of the scores 0.1, 0.8 and 0.9, and gives the boxes above 0.5 as columns.
 */
#include <string.h>

#include "check.h"

#define FAILS(call) GIVES(call, CLMLC_ERROR_RUN, "'gather0'")

static const int64_t two[] = {0, 1, 2}, none[] = {0, 0, 0}, bad[] = {0, 1, 3};

static void set(clmlc_module *module, const int64_t *indices) {
    OK(clmlc_set_input(module, 0, indices, sizeof two));
}

static void gives_two(clmlc_module *module) {
    static const int64_t expected[] = {0, 0, 0, 0, 2, 1, -1, -1, -1};
    int64_t whole[9], real[6];
    uint32_t shape[2];
    OK(clmlc_get_output_shape(module, 0, shape, 2));
    CHECK(shape[0] == 3 && shape[1] == 2);
    OK(clmlc_get_output(module, 0, whole, sizeof whole));
    OK(clmlc_get_output(module, 0, real, sizeof real));
    CHECK(!memcmp(whole, expected, sizeof whole) && !memcmp(real, expected, sizeof real));
    CHECK(clmlc_get_output(module, 0, whole, 8) == CLMLC_ERROR_ARGUMENT);
}

int main(int count, char **words) {
    clmlc_workspace *workspace;
    clmlc_model *model;
    clmlc_module *module;
    const clmlc_step_time *rows;
    size_t row_count;
    uint32_t shape[2];
    int64_t result[9];
    bool done = false;
    CHECK(count == 2);
    OK(clmlc_workspace_create(NULL, &workspace));
    OK(clmlc_model_open(words[1], &model));
    OK(clmlc_module_load(workspace, model, &module));
    CHECK(clmlc_model_output(model, 0)->varies && !clmlc_model_input(model, 0)->varies);
    CHECK(clmlc_get_output_shape(module, 0, shape, 2) == CLMLC_ERROR_ARGUMENT);
    CHECK(clmlc_bind_output(module, 0, (struct _cl_mem *)result) == CLMLC_ERROR_ARGUMENT);

    set(module, bad);
    FAILS(clmlc_run(module));
    CHECK(clmlc_get_output(module, 0, result, sizeof result) == CLMLC_ERROR_ARGUMENT);
    FAILS(clmlc_profile(module, &rows, &row_count));
    OK(clmlc_start(module));
    FAILS(clmlc_get_output(module, 0, result, sizeof result));
    OK(clmlc_start(module));
    clmlc_status status;
    while (!(status = clmlc_poll(module, &done)) && !done) continue;
    FAILS(status);

    set(module, two);
    for (int run = 0; run < 70; run++) OK(clmlc_start(module));
    gives_two(module);
    CHECK(clmlc_get_output_shape(module, 0, shape, 1) == CLMLC_ERROR_ARGUMENT);
    set(module, none);
    OK(clmlc_run(module));
    OK(clmlc_get_output_shape(module, 0, shape, 2));
    CHECK(shape[0] == 3 && shape[1] == 0);
    OK(clmlc_get_output(module, 0, NULL, 0));

    clmlc_module_release(module);
    clmlc_model_release(model);
    clmlc_workspace_release(workspace);
    return 0;
}
