/* The little-endian primitives of the file format. After a fault, every read gives zero. */
#ifndef CLM_READER_H
#define CLM_READER_H

#include <stdint.h>

#include "system.h"

typedef struct clm_reader {
    clm_bytes left;
    const char *fault;
} clm_reader;

void clm_refuse(clm_reader *reader, const char *fault);
clm_bytes clm_take(clm_reader *reader, uint64_t size);
uint32_t clm_u32(clm_reader *reader);
uint64_t clm_u64(clm_reader *reader);
const char *clm_text(clm_reader *reader);
/* The length of a list, which the bytes that are left could hold. */
uint32_t clm_count(clm_reader *reader, size_t least_item_bytes);

#endif
