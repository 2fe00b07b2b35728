/* Failures as a code and a message. Names that start with clm_ are internal. */
#ifndef CLM_ERROR_H
#define CLM_ERROR_H

#include "clmlc.h"

#if defined(__GNUC__) && !defined(_WIN32)
#define CLM_PRINTF(text, first) __attribute__((format(printf, text, first)))
#else
#define CLM_PRINTF(text, first)
#endif

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define TRY(call)                                                                                  \
    do {                                                                                           \
        clmlc_status tried = (call);                                                               \
        if (tried) return tried;                                                                   \
    } while (0)

#define NEED(pointer)                                                                              \
    do {                                                                                           \
        if (!(pointer))                                                                            \
            return clm_fail(CLMLC_ERROR_ARGUMENT, "%s: `%s` is NULL.", __func__, #pointer);        \
    } while (0)

/* Sets the message, and returns `status`. */
clmlc_status clm_fail(clmlc_status status, const char *format, ...) CLM_PRINTF(2, 3);
void clm_explain(const char *format, ...) CLM_PRINTF(1, 2);
void clm_clear_error(void);
clmlc_status clm_out_of_memory(void);

/* Control characters in a model's names must not reach a terminal. Keeps line breaks. */
void clm_make_printable(char *text);

#endif
