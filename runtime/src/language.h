/* The parts of a language model's module, which clmlc/frontends/language/protocol.py names. */
#ifndef CLM_LANGUAGE_H
#define CLM_LANGUAGE_H

#include "module.h"

enum { CLM_DECODE, CLM_SAMPLE, CLM_PREFILL, CLM_LANGUAGE_ENTRIES };
enum { CLM_TOKEN, CLM_POSITION, CLM_TEMPERATURE, CLM_TOP_K, CLM_TOP_P, CLM_SEED, CLM_WORDS };

typedef struct clm_language {
    clmlc_language facts;
    int32_t *stop_tokens; /* The caller frees them, after a failure too. */
    clmlc_module *entries[CLM_LANGUAGE_ENTRIES];
    size_t words[CLM_WORDS];          /* The places of the states that are one number each. */
    size_t tokens_input, start_input; /* Of the prefill. */
    size_t chunk;
} clm_language;

/* Checks each part. `language` starts as zeros. */
clmlc_status clm_find_language(clmlc_module *module, clm_language *language);

#endif
