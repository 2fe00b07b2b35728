/* Prints, as JSON, how fast the C runtime generates with the language model in MODEL.
 *
 *     generation MODEL [REPEATS]
 *
 * A rate is in tokens a second, and null if the context is too short for it.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>

#include "clmlc.h"

enum { PROMPT = 512, ANSWER = 128, DEEP = 4000, REPEATS = 5, MOST_REPEATS = 99 };

static clmlc_module *module;
static clmlc_generator *generator;
static int32_t tokens[DEEP];

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void check(clmlc_status status) {
    if (!status) return;
    fprintf(stderr, "%s\n", clmlc_last_error());
    exit(1);
}

static void generate(size_t count) {
    int32_t token;
    bool is_stop;
    while (count--) check(clmlc_generator_next(generator, &token, &is_stop));
}

/* The generator works one step ahead, and that step belongs to no timing. */
static void let_the_device_finish(void) {
    const char *names[] = {"decode", "sample"};
    for (size_t i = 0; i < 2; i++) {
        clmlc_module *entry;
        check(clmlc_module_entry(module, names[i], &entry));
        check(clmlc_wait(entry));
    }
}

/* From the prompt to the last of `answer` tokens. */
static double time_answer(size_t prompt, size_t answer, const clmlc_sampling *sampling) {
    let_the_device_finish();
    double start = seconds();
    check(clmlc_generator_prompt(generator, tokens, prompt, sampling));
    generate(answer);
    return seconds() - start;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* An answer of one token times the prompt. Otherwise the warm-up leaves the prompt in the cache. */
static void print_rate(const char *name, size_t prompt, size_t answer,
                       const clmlc_sampling *sampling, int repeats) {
    const clmlc_language *language = clmlc_generator_language(generator);
    printf(", \"%s\": ", name);
    if (prompt + answer - 1 > language->context) {
        printf("null");
        return;
    }
    double times[MOST_REPEATS + 1];
    for (int i = 0; i <= repeats; i++) {
        /* With another first token, the cache has nothing of the prompt. */
        if (answer == 1) tokens[0] = (tokens[0] + 1) % (int32_t)language->vocabulary;
        times[i] = time_answer(prompt, answer, sampling);
    }
    qsort(times + 1, (size_t)repeats, sizeof *times, ascending);
    double median = (times[1 + (repeats - 1) / 2] + times[1 + repeats / 2]) / 2;
    printf("%.2f", (double)(answer == 1 ? prompt : answer) / median);
}

int main(int count, char **arguments) {
    int repeats = count == 3 ? atoi(arguments[2]) : REPEATS;
    if (count < 2 || count > 3 || repeats < 1 || repeats > MOST_REPEATS) {
        fputs("Usage: generation MODEL [REPEATS]\n", stderr);
        return 2;
    }
    clmlc_workspace *workspace;
    clmlc_model *model;
    check(clmlc_workspace_create(NULL, &workspace));
    double load = seconds();
    check(clmlc_model_open(arguments[1], &model));
    check(clmlc_module_load(workspace, model, &module));
    check(clmlc_generator_create(model, module, &generator));
    load = seconds() - load;
    const clmlc_language *language = clmlc_generator_language(generator);
    for (size_t i = 0; i < DEEP; i++) tokens[i] = (int32_t)((i * 7919 + 1) % language->vocabulary);

    printf("{\"device\": \"");
    for (const char *c = clmlc_workspace_device(workspace)->name; *c; c++)
        putchar(*c < ' ' || *c == '"' || *c == '\\' ? '?' : *c);
    printf("\", \"context\": %zu, \"load_seconds\": %.3f, \"peak_device_bytes\": %llu",
           language->context, load, (unsigned long long)clmlc_model_peak_memory(model, workspace));
    clmlc_sampling sampling = {
        .size = sizeof sampling, .temperature = 1, .top_k = 40, .top_p = 0.95f, .seed = 1};
    print_rate("prefill_512", PROMPT, 1, NULL, repeats);
    print_rate("decode_128", 1, ANSWER, NULL, repeats);
    print_rate("decode_128_after_4000", DEEP, ANSWER, NULL, repeats);
    print_rate("sample_128", 1, ANSWER, &sampling, repeats);
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf(", \"peak_host_bytes\": %lld}\n", 1024LL * usage.ru_maxrss);

    clmlc_generator_release(generator);
    clmlc_module_release(module);
    clmlc_model_release(model);
    clmlc_workspace_release(workspace);
    return 0;
}
