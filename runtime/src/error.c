#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#ifdef _MSC_VER
#define _Thread_local __declspec(thread)
#endif

/* Has room for the reason of each library that Android may have. */
static _Thread_local char message[8192];

const char *clmlc_last_error(void) { return message; }

static void append(const char *format, va_list arguments) {
    size_t used = strlen(message);
    vsnprintf(message + used, sizeof message - used, format, arguments);
    clm_make_printable(message + used);
}

clmlc_status clm_fail(clmlc_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    clm_clear_error();
    append(format, arguments);
    va_end(arguments);
    return status;
}

void clm_explain(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(format, arguments);
    va_end(arguments);
}

void clm_clear_error(void) { message[0] = '\0'; }

clmlc_status clm_out_of_memory(void) {
    return clm_fail(CLMLC_ERROR_MEMORY, "Out of memory. Free some, or use a smaller model.");
}

void clm_make_printable(char *text) {
    for (; *text; text++)
        if (((unsigned char)*text < ' ' && *text != '\n') || *text == 0x7F) *text = '?';
}
