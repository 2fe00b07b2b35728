/* Pieces of a model's file, on disk. */
#define _DEFAULT_SOURCE
#define _FILE_OFFSET_BITS 64
#include <stdlib.h>
#include <unistd.h>

#include "runner.h"

enum { RECORD_BYTES = CLM_DIGEST_BYTES + 8 };

bool pieces_parse(clm_bytes listing, offer *result) {
    size_t count = listing.size / RECORD_BYTES;
    *result = (offer){listing, calloc(count + 1, sizeof(piece)), count, 0};
    clm_reader records = {listing, NULL};
    for (size_t i = 0; result->pieces && i < count; i++) {
        piece *next = &result->pieces[i];
        next->digest = clm_take(&records, CLM_DIGEST_BYTES).data;
        next->size = clm_u32(&records);
        next->checksum = clm_u32(&records);
        next->offset = result->size;
        result->size += next->size;
    }
    return result->pieces != NULL;
}

bool pieces_write(int file, uint64_t offset, clm_bytes content) {
    for (size_t done = 0; done < content.size;) {
        ssize_t more =
            pwrite(file, content.data + done, content.size - done, (off_t)(offset + done));
        if (more <= 0) return false;
        done += (size_t)more;
    }
    return true;
}

bool pieces_copy(const piece *wanted, int file, uint64_t offset, int target) {
    unsigned char *data = malloc(MAX(wanted->size, 1));
    clm_bytes content = {data, wanted->size};
    bool is_there = data &&
                    pread(file, data, content.size, (off_t)offset) == (ssize_t)content.size &&
                    clm_crc32(content) == wanted->checksum &&
                    (target < 0 || pieces_write(target, wanted->offset, content));
    free(data);
    link_note_work();
    return is_there;
}
