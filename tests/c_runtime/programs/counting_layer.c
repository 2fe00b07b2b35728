/* An OpenCL layer that counts the references that a process holds to each kind of object. Whenever
 * it has no context left, it logs them. */
#include "layer.h"

enum { CONTEXTS, QUEUES, MEMORY, PROGRAMS, KERNELS, EVENTS, KINDS };
static _Atomic long held[KINDS];

/* On 64-bit Linux, one signature passes on every call that has up to nine words. */
#define WORDS void *a, void *b, void *c, void *d, void *e, void *f, void *g, void *h, void *i
#define PASS(position) ((void *(*)(WORDS))below[position])(a, b, c, d, e, f, g, h, i)

/* A position in the ICD dispatch table, a kind, and what the call adds to it. */
#define CALLS(X)                                                                                   \
    X(4, CONTEXTS, !!result) X(6, CONTEXTS, 1) X(7, CONTEXTS, -1)                                  \
    X(9, QUEUES, !!result) X(10, QUEUES, 1) X(11, QUEUES, -1)                                      \
    X(14, MEMORY, !!result) X(82, MEMORY, !!result) X(96, MEMORY, !!result)                        \
    X(17, MEMORY, 1) X(18, MEMORY, -1)                                                             \
    X(26, PROGRAMS, !!result) X(27, PROGRAMS, !!result) X(28, PROGRAMS, 1) X(29, PROGRAMS, -1)     \
    X(34, KERNELS, !!result) X(37, KERNELS, -1)                                                    \
    X(48, EVENTS, !!i) X(59, EVENTS, !!i) X(44, EVENTS, -1)

#define DEFINE(position, kind, change)                                                             \
    static void *call_##position(WORDS) {                                                          \
        void *result = PASS(position);                                                             \
        held[kind] += change;                                                                      \
        if (kind == CONTEXTS && !held[CONTEXTS])                                                   \
            note("queues %ld, memory %ld, programs %ld, kernels %ld, events %ld", held[QUEUES],    \
                 held[MEMORY], held[PROGRAMS], held[KERNELS], held[EVENTS]);                       \
        return result;                                                                             \
    }
CALLS(DEFINE)

#define INSTALL(position, kind, change) ours[position] = call_##position;
static void intercept(void) { CALLS(INSTALL) }
