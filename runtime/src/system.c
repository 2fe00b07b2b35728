#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "system.h"

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A mapping starts at a multiple of this, which every size of page divides, as Windows asks. */
enum { MAPPING_STEP = 1 << 16 };

/* How much is mapped before the bytes that were asked for. */
static size_t lead_of(uint64_t offset) { return (size_t)(offset % MAPPING_STEP); }

static void *start_of(const clm_mapping *mapping) {
    return (void *)(mapping->bytes.data - lead_of(mapping->offset));
}

/* Gives an errno. */
static int measure_part(uint64_t file_bytes, uint64_t offset, uint64_t length, size_t *size) {
    if (offset > file_bytes) return ERANGE;
    if (length == UINT64_MAX) length = file_bytes - offset;
    if (length > file_bytes - offset) return ERANGE;
    *size = (size_t)length;
    return length > SIZE_MAX - MAPPING_STEP ? EFBIG : 0;
}

#ifdef _WIN32
#include <direct.h>
#include <io.h>
#include <windows.h>

void clm_lock(clm_mutex *mutex) { AcquireSRWLockExclusive((PSRWLOCK)mutex); }
void clm_unlock(clm_mutex *mutex) { ReleaseSRWLockExclusive((PSRWLOCK)mutex); }
long clm_add(long *count, long amount) { return InterlockedExchangeAdd(count, amount) + amount; }
void clm_store(long *place, long value) { InterlockedExchange(place, value); }
long clm_process(void) { return (long)GetCurrentProcessId(); }

size_t clm_cores(void) { return 1; }

void clm_parallel_for(size_t count, size_t threads, void (*work)(void *, size_t), void *context) {
    (void)threads;
    for (size_t index = 0; index < count; index++) work(context, index);
}

void *clm_open_library(const char *name, char reason[CLM_REASON_BYTES]) {
    void *library = LoadLibraryA(name);
    if (library) return library;
    DWORD code = GetLastError();
    char words[CLM_REASON_BYTES - 32] = "it, or a library that it needs, is not found ";
    if (code != ERROR_MOD_NOT_FOUND &&
        !FormatMessageA(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                            FORMAT_MESSAGE_MAX_WIDTH_MASK,
                        NULL, code, 0, words, sizeof words, NULL))
        words[0] = '\0';
    snprintf(reason, CLM_REASON_BYTES, "%s(error %lu)", words, code);
    return NULL;
}

void *clm_symbol(void *library, const char *name) {
    return (void *)(uintptr_t)GetProcAddress(library, name);
}

static int map_handle(HANDLE file, uint64_t offset, uint64_t length, clm_mapping *mapping) {
    LARGE_INTEGER file_bytes;
    if (!GetFileSizeEx(file, &file_bytes)) return EBADF;
    size_t size, lead = lead_of(offset);
    int error = measure_part((uint64_t)file_bytes.QuadPart, offset, length, &size);
    *mapping = (clm_mapping){0};
    if (error || !size) return error;
    HANDLE section = CreateFileMappingA(file, NULL, PAGE_READONLY, 0, 0, NULL);
    if (!section) return EACCES;
    unsigned char *start = MapViewOfFile(section, FILE_MAP_READ, (DWORD)(offset >> 32),
                                         (DWORD)(offset - lead), lead + size);
    CloseHandle(section);
    if (start) *mapping = (clm_mapping){{start + lead, size}, offset, -1};
    return start ? 0 : ENOMEM;
}

bool clm_map_part(int descriptor, uint64_t offset, uint64_t length, clm_mapping *mapping) {
    errno = descriptor < 0
                ? EBADF
                : map_handle((HANDLE)_get_osfhandle(descriptor), offset, length, mapping);
    return !errno;
}

bool clm_map_file(const char *path, clm_mapping *mapping) {
    HANDLE file = CreateFileA(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                              OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, NULL);
    if (file == INVALID_HANDLE_VALUE) {
        errno = GetLastError() == ERROR_ACCESS_DENIED ? EACCES : ENOENT;
        return false;
    }
    int error = map_handle(file, 0, UINT64_MAX, mapping);
    CloseHandle(file);
    errno = error;
    return !error;
}

void clm_unmap_file(clm_mapping *mapping) {
    if (mapping->bytes.size) UnmapViewOfFile(start_of(mapping));
    *mapping = (clm_mapping){0};
}

bool clm_has_shrunk(const clm_mapping *mapping) {
    (void)mapping; /* Windows refuses to truncate a mapped file. */
    return false;
}

/* Unlocking pages that are not locked takes them out of the working set. */
static void drop_pages(void *start, size_t bytes) { VirtualUnlock(start, bytes); }

static void make_directory(const char *path) { _mkdir(path); }

static FILE *create_beside(const char *path, char temporary[CLM_PATH_BYTES]) {
    int length = snprintf(temporary, CLM_PATH_BYTES, "%s.%lu.tmp", path, GetCurrentThreadId());
    return length < CLM_PATH_BYTES ? fopen(temporary, "wb") : NULL;
}

static bool rename_over(const char *from, const char *to) {
    return MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING);
}

#else
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { COMPILER_STACK_BYTES = 8 << 20 };

void clm_lock(clm_mutex *mutex) { pthread_mutex_lock(mutex); }
void clm_unlock(clm_mutex *mutex) { pthread_mutex_unlock(mutex); }
long clm_process(void) { return getpid(); }

long clm_add(long *count, long amount) {
    return __atomic_add_fetch(count, amount, __ATOMIC_ACQ_REL);
}

void clm_store(long *place, long value) { __atomic_store_n(place, value, __ATOMIC_RELEASE); }

typedef struct jobs {
    clm_mutex lock;
    size_t next, count;
    void (*work)(void *, size_t);
    void *context;
} jobs;

static void *take_jobs(void *argument) {
    for (jobs *shared = argument;;) {
        clm_lock(&shared->lock);
        size_t index = shared->next++;
        clm_unlock(&shared->lock);
        if (index >= shared->count) return NULL;
        shared->work(shared->context, index);
    }
}

size_t clm_cores(void) {
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
    return cores > 1 ? (size_t)cores : 1;
}

void clm_parallel_for(size_t count, size_t threads, void (*work)(void *, size_t), void *context) {
    jobs shared = {CLM_MUTEX_INITIALIZER, 0, count, work, context};
    pthread_t others[CLM_MOST_THREADS];
    pthread_attr_t attributes;
    size_t started = 0;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, COMPILER_STACK_BYTES);
    while (started + 1 < threads && started + 1 < count &&
           !pthread_create(&others[started], &attributes, take_jobs, &shared))
        started++;
    pthread_attr_destroy(&attributes);
    take_jobs(&shared);
    while (started) pthread_join(others[--started], NULL);
}

/* glibc passes over a library for another processor, and then says that there is none. */
static bool is_for_another_processor(const char *name, const char *error) {
    size_t length = strlen(name);
    return !strncmp(error, name, length) && error[length] == ':' &&
           strstr(error + length, strerror(ENOENT)) && strchr(name, '/') && !access(name, F_OK);
}

void *clm_open_library(const char *name, char reason[CLM_REASON_BYTES]) {
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library) return library;
    const char *error = dlerror();
    if (!error) error = "the linker gives no reason";
    if (is_for_another_processor(name, error)) error = "it is built for another processor";
    /* Paths fill the middle of a long message. What went wrong is at one end. */
    enum { END = CLM_REASON_BYTES / 2 - 2 };
    if (snprintf(reason, CLM_REASON_BYTES, "%s", error) >= CLM_REASON_BYTES)
        snprintf(reason + END, CLM_REASON_BYTES - END, "...%s", error + strlen(error) - END);
    return NULL;
}

void *clm_symbol(void *library, const char *name) { return dlsym(library, name); }

static int map_descriptor(int file, uint64_t offset, uint64_t length, clm_mapping *mapping) {
    struct stat status;
    if (fstat(file, &status)) return errno;
    if (!S_ISREG(status.st_mode)) return S_ISDIR(status.st_mode) ? EISDIR : ESPIPE;
    size_t size, lead = lead_of(offset);
    int error = measure_part((uint64_t)status.st_size, offset, length, &size);
    *mapping = (clm_mapping){0};
    if (error || !size) return error;
    off_t first = (off_t)(offset - lead);
    if ((uint64_t)first != offset - lead) return EOVERFLOW;
    unsigned char *start = mmap(NULL, lead + size, PROT_READ, MAP_PRIVATE, file, first);
    if (start == MAP_FAILED) return errno;
    *mapping = (clm_mapping){{start + lead, size}, offset, file};
    return 0;
}

/* Takes over the descriptor, or passes on the failure to get one. */
static bool map_own(int file, uint64_t offset, uint64_t length, clm_mapping *mapping) {
    if (file < 0) return false;
    int error = map_descriptor(file, offset, length, mapping);
    if (error || !mapping->bytes.size) close(file);
    errno = error;
    return !error;
}

bool clm_map_file(const char *path, clm_mapping *mapping) {
    return map_own(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), 0, UINT64_MAX, mapping);
}

bool clm_map_part(int descriptor, uint64_t offset, uint64_t length, clm_mapping *mapping) {
    return map_own(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), offset, length, mapping);
}

void clm_unmap_file(clm_mapping *mapping) {
    if (!mapping->bytes.size) return;
    munmap(start_of(mapping), lead_of(mapping->offset) + mapping->bytes.size);
    close(mapping->descriptor);
    *mapping = (clm_mapping){0};
}

bool clm_has_shrunk(const clm_mapping *mapping) {
    struct stat status;
    return mapping->bytes.size &&
           (fstat(mapping->descriptor, &status) ||
            (uint64_t)status.st_size < mapping->offset + mapping->bytes.size);
}

static void drop_pages(void *start, size_t bytes) { madvise(start, bytes, MADV_DONTNEED); }

static void make_directory(const char *path) { mkdir(path, 0700); }

static FILE *create_beside(const char *path, char temporary[CLM_PATH_BYTES]) {
    if (snprintf(temporary, CLM_PATH_BYTES, "%s.XXXXXX", path) >= CLM_PATH_BYTES) return NULL;
    int file = mkstemp(temporary);
    FILE *stream = file < 0 ? NULL : fdopen(file, "wb");
    if (file >= 0 && !stream) close(file);
    return stream;
}

static bool rename_over(const char *from, const char *to) { return !rename(from, to); }
#endif

void clm_drop_pages(const clm_mapping *mapping, clm_bytes part) {
    /* Touching one page may bring in its neighbours, as far as a huge page reaches. */
    const size_t reach = 2 << 20;
    if (!mapping->bytes.size) return;
    clm_bytes whole = {start_of(mapping), lead_of(mapping->offset) + mapping->bytes.size};
    size_t start = (size_t)(part.data - whole.data), end = start + part.size;
    size_t before = (uintptr_t)part.data % reach;
    size_t after = (0 - (uintptr_t)(part.data + part.size)) % reach;
    start = before < start ? start - before : 0;
    end = after < whole.size - end ? end + after : whole.size;
    drop_pages((void *)(whole.data + start), end - start);
}

bool clm_set_function(void *function_pointer, void *address) {
    memcpy(function_pointer, &address, sizeof address);
    return address != NULL;
}

bool clm_read_file(const char *path, clm_bytes *content) {
    *content = (clm_bytes){0};
    FILE *stream = fopen(path, "rb");
    if (!stream) return false;
    size_t room = 1 << 15;
    for (unsigned char *more; (more = realloc((void *)content->data, room *= 2)) != NULL;) {
        content->data = more;
        content->size += fread(more + content->size, 1, room - content->size, stream);
        if (content->size < room) break;
    }
    int error = feof(stream) ? 0 : errno;
    fclose(stream);
    errno = error;
    return !error;
}

bool clm_replace_file(const char *path, const clm_bytes *pieces, size_t count) {
    char other[CLM_PATH_BYTES];
    for (size_t end = 0; path[end] && end < sizeof other; end++) {
        other[end] = '\0';
        if (end && (path[end] == '/' || path[end] == '\\')) make_directory(other);
        other[end] = path[end];
    }
    FILE *stream = create_beside(path, other);
    if (!stream) return false;
    bool whole = true;
    for (size_t i = 0; i < count; i++)
        whole &= !pieces[i].size || fwrite(pieces[i].data, pieces[i].size, 1, stream) == 1;
    whole &= !fclose(stream);
    if (whole && rename_over(other, path)) return true;
    remove(other);
    return false;
}

const char *clm_environment(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

void clm_default_cache_directory(char path[CLM_PATH_BYTES]) {
    /* The folders that the Python runtime uses, so that the two share built kernels. */
    static const char *const places[][2] = {
        {"CLMLC_CACHE_DIR", ""},
#if defined(_WIN32)
        {"LOCALAPPDATA", "/clmlc/clmlc/Cache"},
#elif defined(__APPLE__)
        {"HOME", "/Library/Caches/clmlc"},
#else
        {"XDG_CACHE_HOME", "/clmlc"},
        {"HOME", "/.cache/clmlc"},
#endif
    };
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        const char *base = clm_environment(places[i][0]);
        if (*base && snprintf(path, CLM_PATH_BYTES, "%s%s", base, places[i][1]) < CLM_PATH_BYTES)
            return;
    }
    path[0] = '\0';
}

void clm_log(const char *line) {
    fprintf(stderr, "%s\n", line);
#ifdef __ANDROID__
    /* An app's stderr goes nowhere. */
    enum { INFO = 4 };
    int (*write_log)(int, const char *, const char *);
    char reason[CLM_REASON_BYTES];
    void *library = clm_open_library("liblog.so", reason);
    if (library && clm_set_function(&write_log, clm_symbol(library, "__android_log_write")))
        write_log(INFO, "clmlc", line);
#endif
}
