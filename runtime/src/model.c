/* Opens a model, and answers questions about it. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plan.h"

static clmlc_status create(clm_mapping mapping, clm_bytes content, const char *name,
                           clmlc_model **out) {
    clmlc_model *model = calloc(1, sizeof *model);
    if (!model) {
        clm_unmap_file(&mapping);
        return clm_out_of_memory();
    }
    model->references = 1;
    model->mapping = mapping;
    model->lock = (clm_mutex)CLM_MUTEX_INITIALIZER;
    clmlc_status status = clm_decode(model, content, name);
    /* Sources, and the tables of gathered blobs, were read a second time. */
    clm_drop_pages(&mapping, content);
    if (status)
        clmlc_model_release(model);
    else
        *out = model;
    return status;
}

/* From errno. */
static clmlc_status cannot_map(const char *name, const char *remedy) {
    if (errno == EFBIG || errno == EOVERFLOW || errno == ENOMEM)
        return clm_fail(CLMLC_ERROR_MEMORY,
                        "%s is too large for the address space of this %zu-bit process. %s, or "
                        "use a smaller model.",
                        name, 8 * sizeof name,
                        sizeof name < 8 ? "Build it for 64 bits" : "Raise its limit (ulimit -v)");
    return clm_fail(CLMLC_ERROR_ARTIFACT, "Cannot read %s: %s. %s", name, strerror(errno), remedy);
}

clmlc_status clmlc_model_open(const char *path, clmlc_model **out) {
    NEED(out);
    *out = NULL;
    NEED(path);
    clm_mapping mapping;
    if (clm_map_file(path, &mapping)) return create(mapping, mapping.bytes, path, out);
    return cannot_map(path, "Check the path.");
}

clmlc_status clmlc_model_from_descriptor(int descriptor, uint64_t offset, uint64_t length,
                                         clmlc_model **out) {
    NEED(out);
    *out = NULL;
    char name[64];
    snprintf(name, sizeof name, "Descriptor %d from byte %" PRIu64, descriptor, offset);
    clm_mapping mapping;
    if (clm_map_part(descriptor, offset, length, &mapping))
        return create(mapping, mapping.bytes, name, out);
    if (errno == ERANGE)
        return clm_fail(CLMLC_ERROR_ARGUMENT,
                        "%s: the file ends before the model does. Check the offset and the length.",
                        name);
    return cannot_map(name, "It must be a regular file that is open for reading.");
}

clmlc_status clmlc_model_from_memory(const void *data, size_t bytes, clmlc_model **out) {
    NEED(out);
    *out = NULL;
    NEED(data);
    return create((clm_mapping){0}, (clm_bytes){data, bytes}, "The model", out);
}

void clmlc_model_release(clmlc_model *model) {
    if (!model) return;
    clm_unmap_file(&model->mapping);
    clm_drop_model(model);
}

void clm_drop_model(clmlc_model *model) {
    if (clm_add(&model->references, -1)) return;
    clm_clear_model(model);
    free(model);
}

const clmlc_entry *clmlc_model_entry(const clmlc_model *model, size_t index) {
    return model && index < model->entry_count ? &model->entries[index].facts : NULL;
}

const clmlc_tensor *clmlc_model_input(const clmlc_model *model, size_t index) {
    const clmlc_entry *first = clmlc_model_entry(model, 0);
    return first && index < first->input_count ? &first->inputs[index] : NULL;
}

const clmlc_tensor *clmlc_model_output(const clmlc_model *model, size_t index) {
    const clmlc_entry *first = clmlc_model_entry(model, 0);
    return first && index < first->output_count ? &first->outputs[index] : NULL;
}

const clmlc_tensor *clmlc_model_state(const clmlc_model *model, size_t index) {
    return model && index < model->state_count ? &model->state[index].facts : NULL;
}

clmlc_status clm_find(const char *kind, const char *name, const void *records, size_t count,
                      size_t record_bytes, size_t *index) {
    enum { MOST_LISTED = 32 };
    for (*index = 0; *index < count; ++*index)
        if (!strcmp(clm_name_of(records, *index, record_bytes), name)) return CLMLC_OK;
    clm_fail(CLMLC_ERROR_ARGUMENT, "There is no %s '%.200s'. The model has%s", kind, name,
             count ? "" : " none");
    for (size_t i = 0; i < MIN(count, MOST_LISTED); i++)
        clm_explain("%s '%.200s'", i ? "," : "", clm_name_of(records, i, record_bytes));
    clm_explain("%s.", count > MOST_LISTED ? " and more" : "");
    return CLMLC_ERROR_ARGUMENT;
}

static clmlc_status fetch(const clmlc_model *model, clm_attachment *attachment) {
    if (attachment->copy) return CLMLC_OK;
    TRY(clm_check_length(model));
    return clm_copy_blob(model, attachment->content, &attachment->copy);
}

clmlc_status clmlc_model_attachment(const clmlc_model *model, const char *name, const void **data,
                                    size_t *bytes) {
    NEED(data);
    NEED(bytes);
    *data = NULL;
    *bytes = 0;
    NEED(model);
    NEED(name);
    size_t index;
    TRY(clm_find("attachment", name, model->attachments, model->attachment_count,
                 sizeof(clm_attachment), &index));
    clm_attachment *attachment = &model->attachments[index];
    clm_mutex *lock = &((clmlc_model *)model)->lock;
    clm_lock(lock);
    clmlc_status status = fetch(model, attachment);
    clm_unlock(lock);
    TRY(status);
    *data = attachment->copy;
    *bytes = attachment->content.bytes.size;
    return CLMLC_OK;
}
