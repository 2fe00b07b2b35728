/* Keeps models on the device's disk, so that their weights cross the link once.
 *
 * Beside each file lies the list of its pieces, by which a later model finds what it shares. A
 * shared lock on that list says that the model is in use. Nothing here is trusted to be whole: a
 * piece is checked as it is copied, and a file as it is loaded.
 */
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#define _FILE_OFFSET_BITS 64
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "../src/cache.h"
#include "runner.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

/* Small models have a quota of their own, so that a tuner's many trials evict no large one. */
#define MOST_SMALL_BYTES (UINT64_C(1) << 30)
/* What is left for the system, and for built kernels. */
#define SPARE_BYTES (UINT64_C(128) << 20)
enum { MOST_SMALL_FILES = 512, LEAST_SHARED_BYTES = 4096, BLOCK_BYTES = 512 };
enum { LIST_PATH_BYTES = CLM_PATH_BYTES + 8 };

typedef struct stored {
    char *path;
    double used;
    uint64_t size, disk_bytes;
    uint64_t shared_bytes; /* With the offered file. */
    bool is_gone;
} stored;

/* All but the offered file, the least recently used first. */
typedef struct shelf {
    char folder[CLM_PATH_BYTES];
    stored *files;
    size_t count;
    offer *offered;
    piece **by_digest;
} shelf;

static const char *list_of(const char *path, char list[LIST_PATH_BYTES]) {
    snprintf(list, LIST_PATH_BYTES, "%s.list", path);
    return list;
}

void store_remove(const char *path) {
    char list[LIST_PATH_BYTES];
    remove(list_of(path, list));
    remove(path);
}

static int open_own(const char *path) {
    int file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file >= 0 || errno != EEXIST) return file;
    if (!clm_is_private_file(path)) remove(path);
    return open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
}

static bool is_name(const char *name) {
    return strlen(name) == CLM_HEX_BYTES - 1 && !name[strspn(name, "0123456789abcdef")];
}

static int oldest_first(const void *left, const void *right) {
    const stored *a = left, *b = right;
    return (a->used > b->used) - (a->used < b->used);
}

static void scan(shelf *self, const char *own_path) {
    DIR *folder = opendir(self->folder);
    if (!folder) return;
    size_t room = 0;
    while (readdir(folder)) room++;
    rewinddir(folder);
    self->files = calloc(room + 1, sizeof *self->files);
    for (struct dirent *item; self->files && self->count < room && (item = readdir(folder));) {
        char path[CLM_PATH_BYTES];
        struct stat status;
        if (!is_name(item->d_name) ||
            snprintf(path, sizeof path, "%s%s", self->folder, item->d_name) >= CLM_PATH_BYTES ||
            !strcmp(path, own_path) || lstat(path, &status))
            continue;
        self->files[self->count] = (stored){
            .path = strdup(path),
            .used = (double)status.st_mtim.tv_sec + (double)status.st_mtim.tv_nsec / 1e9,
            .size = (uint64_t)status.st_size,
            .disk_bytes = (uint64_t)status.st_blocks * BLOCK_BYTES};
        self->count += self->files[self->count].path != NULL;
    }
    closedir(folder);
    if (self->files) qsort(self->files, self->count, sizeof *self->files, oldest_first);
}

static int digest_order(const void *left, const void *right) {
    const piece *const *a = left, *const *b = right;
    return memcmp((*a)->digest, (*b)->digest, CLM_DIGEST_BYTES);
}

/* The bytes of `donor` that the offered file has too. Unless `target` is -1, they are copied. */
static uint64_t borrow(const shelf *self, const stored *donor, int target) {
    char list[LIST_PATH_BYTES];
    clm_bytes listing = {0};
    offer theirs = {0};
    bool is_listed = clm_is_private_file(donor->path) &&
                     clm_is_private_file(list_of(donor->path, list)) &&
                     clm_read_file(list, &listing) && pieces_parse(listing, &theirs);
    int file = is_listed && target >= 0 ? open(donor->path, O_RDONLY | O_CLOEXEC) : -1;
    piece **first = self->by_digest, **end = first + self->offered->count;
    uint64_t shared = 0;
    for (size_t i = 0; is_listed && i < theirs.count; i++) {
        piece *held = &theirs.pieces[i];
        if (held->size < LEAST_SHARED_BYTES) continue;
        piece **twin = bsearch(&held, first, self->offered->count, sizeof *first, digest_order);
        shared += twin ? held->size : 0;
        if (!twin || file < 0) continue;
        while (twin > first && !digest_order(twin - 1, &held)) twin--;
        for (; twin < end && !digest_order(twin, &held); twin++)
            if (!(*twin)->is_present)
                (*twin)->is_present = pieces_copy(*twin, file, held->offset, target);
    }
    if (file >= 0) close(file);
    free(theirs.pieces);
    free((void *)listing.data);
    return shared;
}

/* Such a file goes even if it is loaded: its weights stay, in the offered one. */
static bool is_replaced(const stored *file) {
    return file->shared_bytes && file->shared_bytes >= file->size - file->size / 10;
}

static bool must_stay(const stored *file) {
    char list[LIST_PATH_BYTES];
    if (is_replaced(file)) return false;
    int claim = open(list_of(file->path, list), O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    if (claim < 0) return false;
    bool is_claimed = flock(claim, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK;
    close(claim);
    return is_claimed;
}

static bool evict(stored *file) {
    if (file->is_gone || must_stay(file)) return false;
    store_remove(file->path);
    return file->is_gone = true;
}

/* A file system that does not tell is taken to have room. */
static uint64_t free_bytes(const shelf *self) {
    struct statvfs disk;
    if (statvfs(self->folder, &disk) || !disk.f_blocks) return UINT64_MAX / 2;
    return (uint64_t)disk.f_bavail * disk.f_frsize;
}

/* Nothing is evicted for a file that would not fit even then. */
static clmlc_status make_room(shelf *self, uint64_t needed) {
    uint64_t room = free_bytes(self), most = room;
    bool is_large = self->offered->size >= LARGE_BYTES;
    if (room >= needed) return CLMLC_OK;
    for (size_t i = 0; is_large && i < self->count; i++)
        if (!must_stay(&self->files[i])) most += self->files[i].disk_bytes;
    if (most < needed)
        return clm_fail(CLMLC_ERROR_DEVICE,
                        "The model needs %.0f MB of disk in %s, which has room for %.0f MB. Free "
                        "some space on the device, or release other models.",
                        (double)needed / 1e6, self->folder, (double)most / 1e6);
    for (int donors_too = 0; donors_too < 2; donors_too++)
        for (size_t i = 0; i < self->count && room < needed; i++)
            if ((donors_too || !self->files[i].shared_bytes) && evict(&self->files[i]))
                room += self->files[i].disk_bytes;
    return CLMLC_OK;
}

/* Large models get half of the space that is theirs or free. `room` is what was free at first. */
static void keep_to_quota(shelf *self, uint64_t room) {
    bool is_large = self->offered->size >= LARGE_BYTES;
    uint64_t bytes = self->offered->size;
    size_t files = 1;
    for (stored *file = self->files; file < self->files + self->count; file++) {
        room += file->disk_bytes;
        if (file->is_gone || (file->size >= LARGE_BYTES) != is_large) continue;
        bytes += file->disk_bytes;
        files++;
    }
    uint64_t most = is_large ? room / 2 : MOST_SMALL_BYTES;
    for (stored *file = self->files; file < self->files + self->count; file++) {
        bool is_over = bytes > most || (!is_large && files > MOST_SMALL_FILES);
        if (!is_over || (file->size >= LARGE_BYTES) != is_large || !evict(file)) continue;
        bytes -= file->disk_bytes;
        files--;
    }
}

static clmlc_status fill(shelf *self, const delivery *target, uint64_t disk_bytes) {
    offer *offered = self->offered;
    if (!(self->by_digest = calloc(offered->count, sizeof *self->by_digest)))
        return clm_out_of_memory();
    for (size_t i = 0; i < offered->count; i++) self->by_digest[i] = &offered->pieces[i];
    qsort(self->by_digest, offered->count, sizeof *self->by_digest, digest_order);
    scan(self, target->path);
    for (size_t i = 0; i < self->count; i++)
        self->files[i].shared_bytes = borrow(self, &self->files[i], -1);
    uint64_t room = free_bytes(self) + disk_bytes;
    TRY(make_room(self, offered->size - MIN(disk_bytes, offered->size) + SPARE_BYTES));
    for (size_t i = self->count; i--;) {
        stored *donor = &self->files[i];
        if (donor->shared_bytes) borrow(self, donor, target->file);
        if (is_replaced(donor)) evict(donor);
    }
    keep_to_quota(self, room);
    return CLMLC_OK;
}

static clmlc_status cannot_store(const char *path) {
    clmlc_status status = clm_fail(
        CLMLC_ERROR_DEVICE, "The runner cannot write %s: %s. Check the folder and its free space.",
        path, strerror(errno));
    store_remove(path);
    return status;
}

clmlc_status store_open(offer *offered, bool is_suspect, delivery *result) {
    char cache[CLM_PATH_BYTES], list[LIST_PATH_BYTES], name[CLM_HEX_BYTES];
    unsigned char digest[CLM_DIGEST_BYTES];
    shelf others = {.offered = offered};
    clm_default_cache_directory(cache);
    clm_sha256(&offered->listing, 1, digest);
    clm_hex(digest, name);
    if (!clm_cache_path(cache, "pieces", "", others.folder) ||
        !clm_cache_path(cache, "pieces", name, result->path))
        return clm_fail(CLMLC_ERROR_DEVICE,
                        "The runner cannot keep the model in %s/pieces. Make that a folder which "
                        "only you can write to.",
                        cache);
    struct stat before;
    result->size = offered->size;
    if ((result->file = open_own(result->path)) < 0 || fstat(result->file, &before) ||
        (result->claim = open_own(list_of(result->path, list))) < 0 ||
        ftruncate(result->file, (off_t)offered->size))
        return cannot_store(result->path);
    /* None of these three is worth failing a load for. */
    flock(result->claim, LOCK_SH);
    pieces_write(result->claim, 0, offered->listing);
    futimens(result->file, NULL);

    /* The client sends the first piece last. */
    bool is_whole = !is_suspect && (uint64_t)before.st_size == offered->size &&
                    pieces_copy(offered->pieces, result->file, 0, -1);
    for (piece *next = offered->pieces; next < offered->pieces + offered->count; next++)
        next->is_present =
            is_whole || (before.st_size && pieces_copy(next, result->file, next->offset, -1));
    if (is_whole) return CLMLC_OK;
    clmlc_status status = fill(&others, result, (uint64_t)before.st_blocks * BLOCK_BYTES);
    if (status && !before.st_size) store_remove(result->path);
    while (others.count) free(others.files[--others.count].path);
    free(others.files);
    free(others.by_digest);
    return status;
}
