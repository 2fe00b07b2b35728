/* Receives a model's file: into the store, or else into memory or a file that has no name. */
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runner.h"

#ifdef __linux__
#define DESCRIPTORS "/proc/self/fd"
#else
#define DESCRIPTORS "/dev/fd"
#endif

static clmlc_status cannot_write(const delivery *self) {
    return clm_fail(CLMLC_ERROR_DEVICE, "The runner cannot write the model to %s: %s. %s",
                    self->path, strerror(errno),
                    self->claim < 0 ? "Free some space there, or set TMPDIR to another folder."
                                    : "Free some space on the device.");
}

static clmlc_status open_temporary(delivery *self) {
    const char *folder = clm_environment("TMPDIR");
    snprintf(self->path, sizeof self->path, "%s/clmlc-XXXXXX", *folder ? folder : "/tmp");
    if ((self->file = mkstemp(self->path)) < 0) return cannot_write(self);
    unlink(self->path);
    return CLMLC_OK;
}

clmlc_status delivery_begin(delivery *self, offer *offered, bool is_suspect) {
    delivery_end(self);
    if ((size_t)offered->size != offered->size)
        return clm_fail(CLMLC_ERROR_DEVICE, "The model is too large for a 32-bit device.");
    bool is_large = offered->size >= LARGE_BYTES;
    if (offered->count) {
        clmlc_status status = store_open(offered, is_suspect, self);
        if (status) delivery_end(self);
        if (!status || is_large) return status;
        for (size_t i = 0; i < offered->count; i++) offered->pieces[i].is_present = false;
    }
    self->size = offered->size;
    if (is_large) return open_temporary(self);
    self->memory = calloc((size_t)self->size + 1, 1);
    return self->memory ? CLMLC_OK : clm_out_of_memory();
}

clmlc_status delivery_write(delivery *self, uint64_t offset, clm_bytes content) {
    if (!content.size || offset > self->size || content.size > self->size - offset)
        return clm_fail(CLMLC_ERROR_ARGUMENT, "The runner got a piece of no file that it expects.");
    if (self->memory) memcpy(self->memory + offset, content.data, content.size);
    if (self->memory || pieces_write(self->file, offset, content)) return CLMLC_OK;
    clmlc_status status = cannot_write(self);
    /* A full disk is worse than sending the start again. */
    if (self->claim >= 0) store_remove(self->path);
    delivery_end(self);
    return status;
}

clmlc_status delivery_open(const delivery *self, clmlc_model **out) {
    if (self->memory) return clmlc_model_from_memory(self->memory, (size_t)self->size, out);
    /* The file may have lost its name meanwhile. */
    char path[sizeof DESCRIPTORS + 16];
    snprintf(path, sizeof path, DESCRIPTORS "/%d", self->file);
    return clmlc_model_open(path, out);
}

void delivery_end(delivery *self) {
    free(self->memory);
    if (self->file >= 0) close(self->file);
    if (self->claim >= 0) close(self->claim);
    *self = NO_DELIVERY;
}
