/* Feeds frames to a model with state, and prints the first value of its first output for each.
 *
 *     stream model.clmlc frames.bin
 *
 * The model has one input, and float32 as its first output. frames.bin holds one raw input after
 * another, as NumPy's array.tofile() writes them. The state stays on the device between frames.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <clmlc.h>

/* Returns what went wrong, or NULL. */
static const char *stream(const clmlc_model *model, clmlc_module *module, const char *path) {
    const clmlc_tensor *input = clmlc_model_input(model, 0), *output = clmlc_model_output(model, 0);
    if (!input || !input->bytes || !output || !output->bytes || strcmp(output->dtype, "float32"))
        return "The model needs an input, and float32 as its first output.";
    FILE *file = fopen(path, "rb");
    if (!file) return "Cannot open the frames.";
    void *frame = malloc(input->bytes);
    float *result = malloc(output->bytes);
    const char *fault = frame && result ? NULL : "Out of memory.";
    for (size_t got; !fault && (got = fread(frame, 1, input->bytes, file)) > 0;) {
        if (got < input->bytes)
            fault = "The last frame is cut short.";
        else if (clmlc_set_input(module, 0, frame, input->bytes) || clmlc_run(module) ||
                 clmlc_get_output(module, 0, result, output->bytes))
            fault = clmlc_last_error();
        else
            printf("%.9g\n", result[0]);
    }
    if (ferror(file)) fault = "Cannot read the frames.";
    fclose(file);
    free(frame);
    free(result);
    return fault;
}

int main(int count, char **words) {
    if (count != 3) {
        fputs("Usage: stream MODEL FRAMES\n", stderr);
        return 2;
    }
    clmlc_workspace *workspace = NULL;
    clmlc_model *model = NULL;
    clmlc_module *module = NULL;
    bool failed = clmlc_model_open(words[1], &model) || clmlc_workspace_create(NULL, &workspace) ||
                  clmlc_module_load(workspace, model, &module);
    const char *fault = failed ? clmlc_last_error() : stream(model, module, words[2]);
    if (fault) fprintf(stderr, "error: %s\n", fault);
    clmlc_module_release(module);
    clmlc_model_release(model);
    clmlc_workspace_release(workspace);
    return fault ? EXIT_FAILURE : EXIT_SUCCESS;
}
