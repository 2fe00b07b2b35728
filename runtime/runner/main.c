/* The runner's command line. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "runner.h"

static const char usage[] =
    "Usage: clmlc-runner COMMAND [OPTION]... [FILE]...\n"
    "  describe                  the device\n"
    "  check MODEL...            validate files; needs no device\n"
    "  run MODEL [INPUT]...      run once\n"
    "  bench MODEL [INPUT]...    time from input on the host to output on the host\n"
    "  profile MODEL [INPUT]...  device time of each step\n"
    "  serve [--text]            answer `clmlc --device` on stdin and stdout\n"
    "Each INPUT holds the raw bytes of one input, in order. Without any, inputs are zeros.\n"
    "Every run starts from the initial state.\n"
    "  --entry NAME              default: the first\n"
    "  --output PREFIX           write output N to PREFIX followed by N.bin\n"
    "  --runs N                  default: as many as fit in 1 s\n"
    "  --device NAME             adreno, gpu, cpu, an index or part of a name\n"
    "  --flush STEPS             flush the queue at this interval; 0 never\n"
    "  --record                  replay recorded launches where the driver can\n"
    "  --performance LEVEL, --priority LEVEL   Qualcomm's hints: high, normal or low\n";

typedef struct arguments {
    const char *command, *entry, *output;
    char **files;
    size_t file_count;
    clmlc_options options;
    uint32_t runs, flush_interval;
    bool sets_flush, record, as_text;
} arguments;

static bool parse_number(const char *text, uint32_t *number) {
    *number = (uint32_t)strtoul(text, NULL, 10);
    return *text && strlen(text) < 10 && !text[strspn(text, "0123456789")];
}

static bool parse_hint(const char *text, clmlc_hint *hint) {
    if (!strcmp(text, "high")) *hint = CLMLC_HINT_HIGH;
    if (!strcmp(text, "normal")) *hint = CLMLC_HINT_NORMAL;
    if (!strcmp(text, "low")) *hint = CLMLC_HINT_LOW;
    return *hint != CLMLC_HINT_DEFAULT;
}

static bool parse_option(arguments *given, const char *name, const char *value) {
    if (!strcmp(name, "--runs")) return parse_number(value, &given->runs) && given->runs;
    if (!strcmp(name, "--flush"))
        return given->sets_flush = parse_number(value, &given->flush_interval);
    if (!strcmp(name, "--performance")) return parse_hint(value, &given->options.performance);
    if (!strcmp(name, "--priority")) return parse_hint(value, &given->options.priority);
    if (!strcmp(name, "--device")) return (given->options.device = value) != NULL;
    if (!strcmp(name, "--entry")) return (given->entry = value) != NULL;
    return !strcmp(name, "--output") && (given->output = value) != NULL;
}

static bool parse(int count, char **words, arguments *given) {
    if (count < 2) return false;
    *given = (arguments){.command = words[1], .files = words + 2};
    given->options.size = sizeof given->options;
    for (int i = 2; i < count; i++) {
        if (strncmp(words[i], "--", 2))
            given->files[given->file_count++] = words[i];
        else if (!strcmp(words[i], "--record"))
            given->record = true;
        else if (!strcmp(words[i], "--text"))
            given->as_text = true;
        else if (++i == count || !parse_option(given, words[i - 1], words[i]))
            return false;
    }
    return true;
}

static int report(clmlc_status status) {
    if (status) fprintf(stderr, "error: %s\n", clmlc_last_error());
    return status ? EXIT_FAILURE : EXIT_SUCCESS;
}

static void print_line(const char *line) { puts(line); }

static void print_name(const char *role, const char *name) {
    char printable[200];
    snprintf(printable, sizeof printable, "%s", name);
    clm_make_printable(printable);
    printf("%s %s:", role, printable);
}

static void print_tensor(const char *role, const clmlc_tensor *tensor) {
    print_name(role, tensor->name);
    printf(" %s (", tensor->dtype);
    for (size_t i = 0; i < tensor->rank; i++) printf("%s%" PRIu32, i ? ", " : "", tensor->shape[i]);
    puts(tensor->varies ? ") at most" : ")");
}

static clmlc_status check(const char *path) {
    clmlc_model *model;
    const clmlc_entry *entry;
    const clmlc_tensor *state;
    TRY(clmlc_model_open(path, &model));
    printf("%s is valid, and needs at most %" PRIu64 " bytes on a device\n", path,
           clmlc_model_peak_memory(model, NULL));
    for (size_t i = 0; (state = clmlc_model_state(model, i)); i++) print_tensor("  state", state);
    for (size_t i = 0; (entry = clmlc_model_entry(model, i)); i++) {
        if (clmlc_model_entry(model, 1)) {
            print_name("entry", entry->name);
            putchar('\n');
        }
        for (size_t j = 0; j < entry->input_count; j++) print_tensor("  input", entry->inputs + j);
        for (size_t j = 0; j < entry->output_count; j++)
            print_tensor("  output", entry->outputs + j);
    }
    clmlc_model_release(model);
    return CLMLC_OK;
}

static void describe(const clmlc_device *device) {
    printf("name: %s\nplatform: %s\ndriver: %s\nkind: %s\ncompute units: %" PRIu32
           "\nlargest work-group: %" PRIu64 "\nlocal memory: %" PRIu64
           "\nlargest image side: %" PRIu64 "\nlargest allocation: %" PRIu64 "\nmemory: %" PRIu64
           "\nextensions: %s\n",
           device->name, device->platform, device->driver, device->kind, device->compute_units,
           device->max_work_group, device->local_bytes, device->max_image_side,
           device->max_allocation, device->memory_bytes, device->extensions);
}

static clmlc_status read_inputs(job *self, const arguments *given) {
    size_t files = given->file_count - 1;
    if (files && files != self->input_count)
        return clm_fail(CLMLC_ERROR_ARGUMENT, "Got %zu input files. Pass %zu, or none for zeros.",
                        files, self->input_count);
    for (size_t i = 0; i < self->input_count; i++) {
        size_t bytes = self->entry->inputs[i].bytes;
        if (files && !clm_read_file(given->files[i + 1], &self->inputs[i]))
            return clm_fail(CLMLC_ERROR_ARGUMENT, "Cannot read %s: %s. Check the path.",
                            given->files[i + 1], strerror(errno));
        if (!files) self->inputs[i] = (clm_bytes){calloc(MAX(bytes, 1), 1), bytes};
        if (!files && !self->inputs[i].data) return clm_out_of_memory();
    }
    return CLMLC_OK;
}

static void release_inputs(job *self) {
    for (size_t i = 0; self->inputs && i < self->input_count; i++)
        free((void *)self->inputs[i].data);
}

static void output_path(const arguments *given, size_t index, char path[CLM_PATH_BYTES]) {
    snprintf(path, CLM_PATH_BYTES, "%s%zu.bin", given->output, index);
}

static clmlc_status check_outputs(const job *self, const arguments *given) {
    if (self->input_count && given->file_count == 1)
        return clm_fail(CLMLC_ERROR_ARGUMENT, "--output needs input files: zeros are only for timing.");
    for (size_t i = 0; i < self->output_count; i++) {
        char path[CLM_PATH_BYTES];
        struct stat written, read;
        output_path(given, i, path);
        for (size_t j = 0; j < given->file_count && !stat(path, &written); j++)
            if (!stat(given->files[j], &read) && read.st_dev == written.st_dev &&
                read.st_ino == written.st_ino)
                return clm_fail(CLMLC_ERROR_ARGUMENT,
                                "Output %zu would overwrite %s. Give --output another prefix.", i,
                                given->files[j]);
    }
    return CLMLC_OK;
}

static clmlc_status write_outputs(const job *self, const arguments *given) {
    for (size_t i = 0; i < self->output_count; i++) {
        char path[CLM_PATH_BYTES];
        clm_bytes bytes = {self->outputs[i], job_output_bytes(self, i)};
        output_path(given, i, path);
        if (!clm_replace_file(path, &bytes, 1))
            return clm_fail(CLMLC_ERROR_ARGUMENT,
                            "Cannot write %s. Check the folder and its free space.", path);
    }
    return CLMLC_OK;
}

static clmlc_status load(clmlc_workspace *workspace, const char *path, clmlc_module **module) {
    clmlc_model *model;
    TRY(clmlc_model_open(path, &model));
    clmlc_status status = clmlc_module_load(workspace, model, module);
    clmlc_model_release(model);
    return status;
}

static clmlc_status execute(job *self, clmlc_module *module, const arguments *given) {
    bool replays;
    TRY(job_open(self, module, given->entry));
    if (given->sets_flush) TRY(clmlc_set_flush_interval(self->module, given->flush_interval));
    TRY(clmlc_set_recording(self->module, given->record, &replays));
    if (given->record && !replays) clm_log("This driver does not record launches.");
    TRY(read_inputs(self, given));
    if (given->output) TRY(check_outputs(self, given));
    if (strcmp(given->command, "run")) TRY(job_save_state(self));
    TRY(job_rewind(self, job_run(self)));
    if (!strcmp(given->command, "profile")) {
        const clmlc_step_time *rows;
        size_t count;
        TRY(job_profile(self, &rows, &count));
        clm_print_profile(self->module, print_line);
    } else {
        timing time = {0};
        if (!strcmp(given->command, "bench")) {
            TRY(job_time(self, given->runs, &time));
            printf("%.3f ms median, %.3f ms best, over %" PRIu32 " runs\n", time.median_ms,
                   time.min_ms, time.runs);
        }
        const char *clml = clmlc_module_clml(self->module);
        const char *device = module->workspace->device.label;
        printf("Ran on %s%s%s\n", device, clml ? ", with " : "", clml ? clml : "");
    }
    return given->output ? write_outputs(self, given) : CLMLC_OK;
}

static clmlc_status use_device(const arguments *given) {
    clmlc_workspace *workspace;
    clmlc_module *module = NULL;
    job self = {0};
    TRY(clmlc_workspace_create(&given->options, &workspace));
    clmlc_status status = given->file_count ? load(workspace, given->files[0], &module) : CLMLC_OK;
    if (module) status = execute(&self, module, given);
    if (!given->file_count) describe(clmlc_workspace_device(workspace));
    release_inputs(&self);
    job_release(&self);
    clmlc_module_release(module);
    clmlc_workspace_release(workspace);
    return status;
}

int main(int count, char **words) {
    arguments given;
    const char *command = parse(count, words, &given) ? given.command : "";
    bool runs = !strcmp(command, "run") || !strcmp(command, "bench") || !strcmp(command, "profile");
    if ((runs && given.file_count) || (!strcmp(command, "describe") && !given.file_count))
        return report(use_device(&given));
    if (!strcmp(command, "serve") && !given.file_count) return serve(&given.options, given.as_text);
    if (!strcmp(command, "check") && given.file_count) {
        int failed = EXIT_SUCCESS;
        for (size_t i = 0; i < given.file_count; i++) failed |= report(check(given.files[i]));
        return failed;
    }
    bool asked = !strcmp(command, "--help") || !strcmp(command, "-h");
    fputs(usage, asked ? stdout : stderr);
    return asked ? EXIT_SUCCESS : 2;
}
