/* How a model's file gets to the runner, for clmlc/runtime/remote/transfer.py.
 *
 * The client offers the file as a list of pieces, sends those that are missing, and has it opened.
 * A stored file is named by the hash of its list, so whoever writes to it writes the same bytes.
 * Runners therefore never wait for each other, not even for one whose client has vanished.
 */
#ifndef CLM_TRANSFER_H
#define CLM_TRANSFER_H

#include "../src/error.h"
#include "../src/hash.h"

/* Anything smaller may be held in memory. */
#define LARGE_BYTES (UINT64_C(64) << 20)

typedef struct piece {
    const unsigned char *digest;
    uint64_t offset;
    uint32_t size, checksum;
    bool is_present;
} piece;

/* For each piece, `listing` has its SHA-256, its u32 size and its u32 CRC-32. */
typedef struct offer {
    clm_bytes listing;
    piece *pieces;
    size_t count;
    uint64_t size;
} offer;

/* A file that is arriving: in `memory` if that is not NULL, or else in `file`. */
typedef struct delivery {
    uint64_t size;
    unsigned char *memory;
    int file;
    int claim; /* While this is open, no runner evicts the stored file. -1 if it is not stored. */
    char path[CLM_PATH_BYTES];
} delivery;

#define NO_DELIVERY ((delivery){.file = -1, .claim = -1})

/* pieces.c. The result points into `listing`. The caller frees its pieces. */
bool pieces_parse(clm_bytes listing, offer *result);
bool pieces_write(int file, uint64_t offset, clm_bytes content);
/* Whether `file` holds the piece at `offset`. If so, it is also written to `target`, unless that
 * is -1. */
bool pieces_copy(const piece *wanted, int file, uint64_t offset, int target);

/* store.c. Opens the stored file, and fills it with what the store has. A file that looks whole is
 * read through only if it `is_suspect`. */
clmlc_status store_open(offer *offered, bool is_suspect, delivery *result);
void store_remove(const char *path);

/* delivery.c. An offer with no pieces is not stored. */
clmlc_status delivery_begin(delivery *self, offer *offered, bool is_suspect);
clmlc_status delivery_write(delivery *self, uint64_t offset, clm_bytes content);
/* The delivery must last until the model's module is loaded. */
clmlc_status delivery_open(const delivery *self, clmlc_model **out);
void delivery_end(delivery *self);

#endif
