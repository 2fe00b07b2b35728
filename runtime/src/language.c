#include "language.h"

#include <stdlib.h>
#include <string.h>

#define FACTS "language_model"
enum { WORD_BYTES = 4, LONGEST_CONTEXT = 1 << 24 };

static clmlc_status misfit(const char *kind, const char *name) {
    return clm_fail(CLMLC_ERROR_ARTIFACT,
                    "The language model's %s '%s' is missing, or is not as this runtime expects "
                    "it. Compile the model again.",
                    kind, name);
}

static int32_t word_at(const unsigned char *bytes, size_t index) {
    uint32_t word = 0;
    for (size_t i = WORD_BYTES; i--;) word = word << 8 | bytes[index * WORD_BYTES + i];
    return (int32_t)word;
}

static clmlc_status read_facts(const clmlc_model *model, clm_language *language) {
    const void *data;
    size_t bytes;
    clmlc_status status = clmlc_model_attachment(model, FACTS, &data, &bytes);
    if (status == CLMLC_ERROR_ARGUMENT)
        return clm_fail(status, "This is no language model. Compile one from a hub name, a folder "
                                "or a .gguf file.");
    TRY(status);
    if (bytes % WORD_BYTES || bytes < 2 * WORD_BYTES) return misfit("attachment", FACTS);
    int32_t context = word_at(data, 0), vocabulary = word_at(data, 1);
    if (context < 1 || context > LONGEST_CONTEXT || vocabulary < 1)
        return misfit("attachment", FACTS);
    size_t count = bytes / WORD_BYTES - 2;
    if (!(language->stop_tokens = malloc(bytes))) return clm_out_of_memory();
    for (size_t i = 0; i < count; i++) language->stop_tokens[i] = word_at(data, 2 + i);
    language->facts =
        (clmlc_language){(size_t)context, (size_t)vocabulary, language->stop_tokens, count};
    return CLMLC_OK;
}

static bool is_word(const clmlc_tensor *tensor, const char *dtype) {
    return tensor->bytes == WORD_BYTES && !tensor->varies && !strcmp(tensor->dtype, dtype);
}

static bool is_step(const clmlc_entry *entry) {
    return !entry->input_count && entry->output_count == 1 && is_word(entry->outputs, "int32");
}

static bool read_prefill(const clmlc_entry *entry, clm_language *language) {
    const clmlc_tensor *inputs = entry->inputs;
    if (entry->input_count != 2 ||
        clm_find("input", "tokens", inputs, 2, sizeof *inputs, &language->tokens_input) ||
        clm_find("input", "start", inputs, 2, sizeof *inputs, &language->start_input))
        return false;
    const clmlc_tensor *tokens = &inputs[language->tokens_input];
    language->chunk = tokens->bytes / WORD_BYTES;
    return language->chunk && !strcmp(tokens->dtype, "int32") &&
           is_word(&inputs[language->start_input], "int32");
}

clmlc_status clm_find_language(clmlc_module *module, clm_language *language) {
    static const char *const entries[CLM_LANGUAGE_ENTRIES] = {"decode", "sample", "prefill"};
    static const struct {
        const char *name, *dtype;
    } words[CLM_WORDS] = {{"token", "int32"}, {"position", "int32"}, {"temperature", "float32"},
                          {"top_k", "int32"}, {"top_p", "float32"},  {"seed", "uint32"}};
    const clmlc_model *model = module->shared->model;
    TRY(read_facts(model, language));
    for (size_t i = 0; i < COUNT(entries); i++) {
        clmlc_module **entry = &language->entries[i];
        if (clmlc_module_entry(module, entries[i], entry)) return misfit("entry", entries[i]);
        const clmlc_entry *facts = &model->entries[*entry - module->shared->entries].facts;
        if (i == CLM_PREFILL ? !read_prefill(facts, language) : !is_step(facts))
            return misfit("entry", entries[i]);
    }
    for (size_t i = 0; i < COUNT(words); i++) {
        size_t *place = &language->words[i];
        if (clm_find("state", words[i].name, model->state, model->state_count, sizeof(clm_state),
                     place) ||
            !is_word(&model->state[*place].facts, words[i].dtype))
            return misfit("state", words[i].name);
    }
    return CLMLC_OK;
}
