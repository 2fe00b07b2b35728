/* What differs between POSIX and Windows, but for the rules of cache.c. */
#ifndef CLM_SYSTEM_H
#define CLM_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
typedef struct clm_mutex {
    void *slim_lock;
} clm_mutex;
#define CLM_MUTEX_INITIALIZER                                                                      \
    { 0 }
#else
#include <pthread.h>
typedef pthread_mutex_t clm_mutex;
#define CLM_MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#endif

enum { CLM_PATH_BYTES = 4096, CLM_REASON_BYTES = 512, CLM_MOST_THREADS = 16 };

typedef struct clm_bytes {
    const unsigned char *data;
    size_t size;
} clm_bytes;

typedef struct clm_mapping {
    clm_bytes bytes;
    uint64_t offset; /* Of `bytes` in the file. */
    int descriptor;  /* Open unless `bytes` is empty, to see whether the file has shrunk. */
} clm_mapping;

void clm_lock(clm_mutex *mutex);
void clm_unlock(clm_mutex *mutex);
/* Adds atomically, and returns the sum. */
long clm_add(long *count, long amount);
void clm_store(long *place, long value);

/* Differs in a forked child. */
long clm_process(void);

size_t clm_cores(void);
/* Calls `work(context, index)` for each index below `count`, on at most CLM_MOST_THREADS. */
void clm_parallel_for(size_t count, size_t threads, void (*work)(void *, size_t), void *context);

/* NULL on failure, with the system's words for it in `reason`. */
void *clm_open_library(const char *name, char reason[CLM_REASON_BYTES]);
void *clm_symbol(void *library, const char *name);
/* ISO C has no cast from a data pointer to a function pointer. False if `address` is NULL. */
bool clm_set_function(void *function_pointer, void *address);

/* Both set errno on failure: ERANGE if the file has no such part. UINT64_MAX is all the rest. */
bool clm_map_file(const char *path, clm_mapping *mapping);
bool clm_map_part(int descriptor, uint64_t offset, uint64_t length, clm_mapping *mapping);
void clm_unmap_file(clm_mapping *mapping);
/* Touching a mapping past the present end of its file kills the process. */
bool clm_has_shrunk(const clm_mapping *mapping);
/* A copy that the caller frees, after a failure too. Sets errno on failure. */
bool clm_read_file(const char *path, clm_bytes *content);
/* Lets the pages around a part of a mapping leave memory; they are read again if needed. */
void clm_drop_pages(const clm_mapping *mapping, clm_bytes part);
/* Makes the folders. A reader sees the old content or all of the new, never a part. */
bool clm_replace_file(const char *path, const clm_bytes *pieces, size_t count);

/* "" where there is none, as in an Android app. */
void clm_default_cache_directory(char path[CLM_PATH_BYTES]);
/* "" if it is not set. */
const char *clm_environment(const char *name);
/* One line to stderr, and on Android to logcat. */
void clm_log(const char *line);

#endif
