/* Linked into the tests' JNI library with --wrap, to count the blocks of that library alone. */
#include <stddef.h>

void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t);
void __real_free(void *);

static _Atomic long blocks;

static void *counted(void *block) {
    blocks += block != NULL;
    return block;
}

void *__wrap_malloc(size_t size) { return counted(__real_malloc(size)); }
void *__wrap_calloc(size_t count, size_t size) { return counted(__real_calloc(count, size)); }

void *__wrap_realloc(void *block, size_t size) {
    return block ? __real_realloc(block, size) : __wrap_malloc(size);
}

void __wrap_free(void *block) {
    blocks -= block != NULL;
    __real_free(block);
}

long Java_Lifetimes_blocks(void) { return blocks; }
