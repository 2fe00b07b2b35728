/* Reads and checks the file a chunk at a time, so that little of it is ever in memory. */
#include <stdlib.h>
#include <string.h>

#include "hash.h"
#include "plan.h"

static clmlc_status changed(const clmlc_model *model) {
    return clm_fail(CLMLC_ERROR_ARTIFACT, "%s has changed since it was opened. Open it again.",
                    model->name);
}

/* `sink` and `checksum` may be NULL. The sum comes second, so that it vouches for what was sent. */
static clmlc_status walk(const clmlc_model *model, clm_bytes bytes, size_t row_bytes,
                         clm_sink *sink, void *context, uint32_t *checksum) {
    size_t most = MAX(CLM_CHUNK_BYTES / row_bytes, 1) * row_bytes;
    for (size_t offset = 0; offset < bytes.size;) {
        clm_bytes chunk = {bytes.data + offset, MIN(most, bytes.size - offset)};
        if (sink) TRY(sink(context, offset, chunk));
        if (checksum) *checksum = clm_extend_crc32(*checksum, chunk);
        clm_drop_pages(&model->mapping, chunk);
        offset += chunk.size;
    }
    return CLMLC_OK;
}

static bool is_padded(const clmlc_model *model, const clm_section *section) {
    static const unsigned char zeros[CLM_BLOB_ALIGNMENT] = {0};
    clm_bytes padding = {section->bytes.data + section->bytes.size, section->padding};
    if (!padding.size) return true;
    bool is_zero = !memcmp(padding.data, zeros, padding.size);
    clm_drop_pages(&model->mapping, padding);
    return is_zero;
}

bool clm_is_intact(const clmlc_model *model, const clm_section *section) {
    uint32_t checksum = 0;
    walk(model, section->bytes, 1, NULL, NULL, &checksum);
    return checksum == section->checksum && is_padded(model, section);
}

clmlc_status clm_read_blob(const clmlc_model *model, clm_blob blob, size_t row_bytes,
                           clm_sink *sink, void *context) {
    const clm_section *section = &model->sections[blob.section];
    bool checks = blob.section && model->mapping.bytes.size;
    uint32_t checksum = 0;
    TRY(walk(model, blob.bytes, row_bytes, sink, context, checks ? &checksum : NULL));
    if (checks && (checksum != section->checksum || !is_padded(model, section)))
        return changed(model);
    return CLMLC_OK;
}

static clmlc_status copy_chunk(void *copy, size_t offset, clm_bytes chunk) {
    memcpy((unsigned char *)copy + offset, chunk.data, chunk.size);
    return CLMLC_OK;
}

clmlc_status clm_copy_blob(const clmlc_model *model, clm_blob blob, unsigned char **copy) {
    unsigned char *made = calloc(blob.bytes.size + 1, 1);
    clmlc_status status =
        made ? clm_read_blob(model, blob, 1, copy_chunk, made) : clm_out_of_memory();
    if (status)
        free(made);
    else
        *copy = made;
    return status;
}

clmlc_status clm_check_length(const clmlc_model *model) {
    return clm_has_shrunk(&model->mapping) ? changed(model) : CLMLC_OK;
}

clmlc_status clm_check_file(const clmlc_model *model, const bool *was_read) {
    if (!model->mapping.bytes.size) return CLMLC_OK;
    TRY(clm_check_length(model));
    if (memcmp(model->mapping.bytes.data, model->header, sizeof model->header))
        return changed(model);
    for (size_t i = 0; i < model->section_count; i++)
        if ((!i || !was_read[i]) && !clm_is_intact(model, &model->sections[i]))
            return changed(model);
    return CLMLC_OK;
}
