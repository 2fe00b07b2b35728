#include "reader.h"

static const char past_the_end[] = "a table runs past its end";

void clm_refuse(clm_reader *reader, const char *fault) {
    if (!reader->fault) reader->fault = fault;
}

clm_bytes clm_take(clm_reader *reader, uint64_t size) {
    if (size > reader->left.size) clm_refuse(reader, past_the_end);
    if (reader->fault || !size) return (clm_bytes){reader->left.data, 0};
    clm_bytes taken = {reader->left.data, (size_t)size};
    reader->left.data += taken.size;
    reader->left.size -= taken.size;
    return taken;
}

static uint64_t number(clm_bytes bytes) {
    uint64_t value = 0;
    while (bytes.size) value = value << 8 | bytes.data[--bytes.size];
    return value;
}

uint32_t clm_u32(clm_reader *reader) { return (uint32_t)number(clm_take(reader, 4)); }
uint64_t clm_u64(clm_reader *reader) { return number(clm_take(reader, 8)); }

const char *clm_text(clm_reader *reader) {
    clm_bytes text = clm_take(reader, (uint64_t)clm_u32(reader) + 1);
    if (text.size && text.data[text.size - 1]) clm_refuse(reader, "a text has no terminator");
    return reader->fault ? "" : (const char *)text.data;
}

uint32_t clm_count(clm_reader *reader, size_t least_item_bytes) {
    uint32_t count = clm_u32(reader);
    if (count > reader->left.size / least_item_bytes) clm_refuse(reader, past_the_end);
    return reader->fault ? 0 : count;
}
