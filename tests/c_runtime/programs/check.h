#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "clmlc.h"

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s\n%s\n", __LINE__, #condition, clmlc_last_error());        \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define OK(call) CHECK((call) == CLMLC_OK)
#define GIVES(call, status, words) CHECK((call) == (status) && strstr(clmlc_last_error(), words))
