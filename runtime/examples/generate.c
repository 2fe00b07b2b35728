/* Continues token ids with a language model, and prints each new id as it comes.
 *
 *     generate model.clmlc MAX_TOKENS TEMPERATURE ID...
 *
 * At temperature 0 each token is the likeliest. The ids are those of the model's own tokenizer.
 */
#include <stdio.h>
#include <stdlib.h>

#include <clmlc.h>

enum { FIRST_ID = 4 };

/* -1 unless the text is a number from 0 to INT32_MAX. */
static int32_t whole_number(const char *text) {
    char *end;
    long long number = strtoll(text, &end, 10);
    return end == text || *end || number < 0 || number > INT32_MAX ? -1 : (int32_t)number;
}

static clmlc_status generate(clmlc_generator *generator, const int32_t *prompt, size_t count,
                             int32_t most, float temperature) {
    clmlc_sampling sampling = {
        .size = sizeof sampling, .temperature = temperature, .top_k = 40, .top_p = 0.95f};
    clmlc_status status = clmlc_generator_prompt(generator, prompt, count, &sampling);
    for (int32_t made = 0, token; !status && made < most; made++) {
        bool is_stop;
        if ((status = clmlc_generator_next(generator, &token, &is_stop)) || is_stop) break;
        printf("%ld\n", (long)token);
        fflush(stdout);
    }
    return status;
}

int main(int count, char **words) {
    bool is_right = count > FIRST_ID && whole_number(words[2]) >= 0;
    char *end = NULL;
    float temperature = is_right ? strtof(words[3], &end) : 0;
    int32_t *prompt = calloc((size_t)count, sizeof *prompt);
    for (int i = FIRST_ID; prompt && i < count; i++)
        is_right &= (prompt[i - FIRST_ID] = whole_number(words[i])) >= 0;
    if (!prompt || !is_right || end == words[3] || *end) {
        fputs(prompt ? "Usage: generate MODEL MAX_TOKENS TEMPERATURE ID...\n" : "Out of memory.\n",
              stderr);
        free(prompt);
        return 2;
    }
    clmlc_workspace *workspace = NULL;
    clmlc_model *model = NULL;
    clmlc_module *module = NULL;
    clmlc_generator *generator = NULL;
    bool failed =
        clmlc_model_open(words[1], &model) || clmlc_workspace_create(NULL, &workspace) ||
        clmlc_module_load(workspace, model, &module) ||
        clmlc_generator_create(model, module, &generator) ||
        generate(generator, prompt, (size_t)count - FIRST_ID, whole_number(words[2]), temperature);
    if (failed) fprintf(stderr, "error: %s\n", clmlc_last_error());
    clmlc_generator_release(generator);
    clmlc_module_release(module);
    clmlc_model_release(model);
    clmlc_workspace_release(workspace);
    free(prompt);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
