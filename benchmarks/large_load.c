/* For large.py: loads MODEL, runs it from INPUT to OUTPUT, and prints what the load took. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "clmlc.h"

static double status_bytes(const char *format) {
    char line[256];
    double kilobytes = 0;
    FILE *file = fopen("/proc/self/status", "r");
    while (file && fgets(line, sizeof line, file)) sscanf(line, format, &kilobytes);
    if (file) fclose(file);
    return 1024 * kilobytes;
}

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void check(clmlc_status status) {
    if (!status) return;
    fprintf(stderr, "%s\n", clmlc_last_error());
    exit(1);
}

int main(int count, char **arguments) {
    static char values[1 << 20];
    clmlc_workspace *workspace;
    clmlc_model *model;
    clmlc_module *module;
    FILE *input = count == 4 ? fopen(arguments[2], "rb") : NULL;
    FILE *output = input ? fopen(arguments[3], "wb") : NULL;
    if (!output) return 2;
    size_t bytes = fread(values, 1, sizeof values, input);

    check(clmlc_workspace_create(NULL, &workspace));
    double before = status_bytes("VmRSS: %lf");
    double wall = seconds(CLOCK_MONOTONIC), cpu = seconds(CLOCK_PROCESS_CPUTIME_ID);
    check(clmlc_model_open(arguments[1], &model));
    check(clmlc_module_load(workspace, model, &module));
    wall = seconds(CLOCK_MONOTONIC) - wall, cpu = seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu;
    check(clmlc_set_input(module, 0, values, bytes));
    check(clmlc_run(module));
    check(clmlc_get_output(module, 0, values, bytes));
    printf("[%f, %f, %f, %f]\n", before, status_bytes("VmHWM: %lf"), wall, cpu);
    return fwrite(values, 1, bytes, output) != bytes || fclose(output);
}
