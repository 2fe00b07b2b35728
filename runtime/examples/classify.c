/* Prints the best class of a model that has one input, and float32 scores as its first output.
 *
 *     classify model.clmlc input.bin
 *
 * input.bin holds the raw bytes of the input, as NumPy's array.tofile() writes them.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <clmlc.h>

static bool read_exactly(const char *path, void *data, size_t bytes) {
    FILE *file = fopen(path, "rb");
    bool whole = file && fread(data, 1, bytes, file) == bytes && fgetc(file) == EOF;
    if (file) fclose(file);
    return whole;
}

/* Returns what went wrong, or NULL. An app calls this for each frame. */
static const char *classify(const clmlc_model *model, clmlc_module *module, const char *path) {
    const clmlc_tensor *input = clmlc_model_input(model, 0), *output = clmlc_model_output(model, 0);
    if (!input || !output || !output->bytes || strcmp(output->dtype, "float32"))
        return "The model is no classifier.";
    void *pixels = malloc(input->bytes);
    float *scores = malloc(output->bytes);
    const char *fault = NULL;
    if (!pixels || !scores || !read_exactly(path, pixels, input->bytes)) {
        fault = "Cannot read the input, or its size is wrong.";
    } else if (clmlc_set_input(module, 0, pixels, input->bytes) || clmlc_run(module) ||
               clmlc_get_output(module, 0, scores, output->bytes)) {
        fault = clmlc_last_error();
    } else {
        size_t best = 0;
        for (size_t i = 1; i < output->bytes / sizeof *scores; i++)
            if (scores[i] > scores[best]) best = i;
        printf("class %zu, score %g\n", best, scores[best]);
    }
    free(pixels);
    free(scores);
    return fault;
}

int main(int count, char **words) {
    if (count != 3) {
        fputs("Usage: classify MODEL INPUT\n", stderr);
        return 2;
    }
    clmlc_workspace *workspace = NULL;
    clmlc_model *model = NULL;
    clmlc_module *module = NULL;
    bool failed = clmlc_model_open(words[1], &model) || clmlc_workspace_create(NULL, &workspace) ||
                  clmlc_module_load(workspace, model, &module);
    const char *fault = failed ? clmlc_last_error() : classify(model, module, words[2]);
    if (fault) fprintf(stderr, "error: %s\n", fault);
    clmlc_module_release(module);
    clmlc_model_release(model);
    clmlc_workspace_release(workspace);
    return fault ? EXIT_FAILURE : EXIT_SUCCESS;
}
