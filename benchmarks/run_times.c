/* Prints the median microseconds of a run, from its inputs to its first output.
 *
 *     run_times spans|copies MODEL INPUT...
 *
 * With `spans` it calls clmlc_run_with, and else clmlc_set_input, clmlc_run and clmlc_get_output.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "clmlc.h"

/* As in RunTimes.java. */
enum { WARM_UP = 3000, RUNS = 3000, MOST_INPUTS = 8 };

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

static void check(clmlc_status status) {
    if (!status) return;
    fprintf(stderr, "%s\n", clmlc_last_error());
    exit(1);
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int count, char **words) {
    if (count < 3 || count > 3 + MOST_INPUTS) return 2;
    clmlc_workspace *workspace;
    clmlc_model *model;
    clmlc_module *module;
    check(clmlc_workspace_create(NULL, &workspace));
    check(clmlc_model_open(words[2], &model));
    check(clmlc_module_load(workspace, model, &module));
    size_t input_count = (size_t)count - 3, bytes = clmlc_model_output(model, 0)->bytes;
    clmlc_span inputs[MOST_INPUTS], output = {0, malloc(bytes), bytes};
    for (size_t i = 0; i < input_count; i++) {
        FILE *file = fopen(words[3 + i], "rb");
        if (!file) return 2;
        size_t room = clmlc_model_input(model, i)->bytes;
        void *data = malloc(room);
        inputs[i] = (clmlc_span){i, data, fread(data, 1, room, file)};
        fclose(file);
    }
    static double times[WARM_UP + RUNS];
    bool copies = !strcmp(words[1], "copies");
    for (size_t run = 0; run < WARM_UP + RUNS; run++) {
        double start = microseconds();
        for (size_t i = 0; copies && i < input_count; i++)
            check(clmlc_set_input(module, i, inputs[i].data, inputs[i].bytes));
        check(copies ? clmlc_run(module) : clmlc_run_with(module, inputs, input_count, &output, 1));
        if (copies) check(clmlc_get_output(module, 0, output.data, output.bytes));
        times[run] = microseconds() - start;
    }
    qsort(times + WARM_UP, RUNS, sizeof *times, compare);
    printf("%f\n", times[WARM_UP + RUNS / 2]);
    clmlc_module_release(module);
    clmlc_model_release(model);
    clmlc_workspace_release(workspace);
}
