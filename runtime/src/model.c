/* Reads a .clmlc file. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "hash.h"
#include "plan.h"
#include "reader.h"

enum { FORMAT_VERSION = 3, HEADER_BYTES = 32, BLOB_ALIGNMENT = 64 };
/* No record is smaller, so a damaged count cannot ask for much more memory than the file has. */
enum { TEXT_BYTES = 5, TENSOR_BYTES = 62, STEP_BYTES = 26, LAUNCH_BYTES = 37, LABEL_BYTES = 13 };

static const char magic[8] = "\211CLMLC\r\n";
static const char no_memory[] = "out of memory";

/* Heads each allocation of a model, so that one loop frees them all. */
typedef union clm_block {
    union clm_block *next;
    uint64_t alignment[2];
} clm_block;

typedef struct source_copy {
    const struct source_copy *next;
    const unsigned char *in_file;
    clm_bytes copy;
} source_copy;

typedef struct parser {
    clm_reader in;
    clm_bytes blobs;
    uint32_t version;
    clmlc_model *model;
    const source_copy *sources;
    size_t source_bytes;
} parser;

/* Zeroed, and freed with the model. */
static void *allocate(parser *p, size_t count, size_t item_bytes) {
    bool fits = count < (SIZE_MAX - sizeof(clm_block)) / item_bytes;
    clm_block *block = fits ? calloc(1, sizeof *block + count * item_bytes) : NULL;
    if (!block) {
        clm_refuse(&p->in, no_memory);
        return NULL;
    }
    block->next = p->model->blocks;
    p->model->blocks = block;
    return block + 1;
}

/* A zero byte follows the copy. */
static clm_bytes copy_of(parser *p, const void *data, size_t size) {
    void *copy = allocate(p, size + 1, 1);
    return copy ? (clm_bytes){memcpy(copy, data, size), size} : (clm_bytes){0};
}

/* Reads the length of a list, and allocates its items. */
static void *list(parser *p, size_t *count, size_t least_item_bytes, size_t item_bytes) {
    size_t length = clm_count(&p->in, least_item_bytes);
    void *items = length ? allocate(p, length, item_bytes) : NULL;
    *count = items ? length : 0;
    return items;
}

static clm_numbers numbers(parser *p) {
    size_t count;
    uint32_t *values = list(p, &count, sizeof *values, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = clm_u32(&p->in);
    return (clm_numbers){values, count};
}

/* A text that is compared, which a zero byte must not cut short. */
static const char *keyword(parser *p) {
    const char *text = clm_text(&p->in);
    if (!p->in.fault && text + strlen(text) + 1 != (const char *)p->in.left.data)
        clm_refuse(&p->in, "a text holds a zero byte");
    return text;
}

static void skip_texts(parser *p, size_t count) {
    while (count--) clm_text(&p->in);
}

static void skip_text_list(parser *p) { skip_texts(p, clm_count(&p->in, TEXT_BYTES)); }

static clm_bytes blob(parser *p) {
    clm_reader area = {p->blobs, NULL};
    clm_take(&area, clm_u64(&p->in));
    clm_bytes bytes = clm_take(&area, clm_u64(&p->in));
    if (area.fault) clm_refuse(&p->in, "a blob runs past the end");
    return bytes;
}

/* Building takes long, so it must not depend on the file. Launches that share a source there share
 * its copy. */
static clm_bytes source(parser *p) {
    clm_bytes text = blob(p);
    for (const source_copy *known = p->sources; known && !p->in.fault; known = known->next)
        if (known->in_file == text.data && known->copy.size == text.size) return known->copy;
    if ((p->source_bytes += text.size) > p->blobs.size) clm_refuse(&p->in, "its sources overlap");
    source_copy *entry = p->in.fault ? NULL : allocate(p, 1, sizeof *entry);
    if (!entry) return (clm_bytes){0};
    *entry = (source_copy){p->sources, text.data, copy_of(p, text.data, text.size)};
    p->sources = entry;
    return entry->copy;
}

static void read_tensor(parser *p, clm_tensor *tensor) {
    tensor->facts.name = clm_text(&p->in);
    uint32_t role = clm_u32(&p->in);
    if (role > CLM_STATUS) clm_refuse(&p->in, "a tensor has an unknown role");
    tensor->role = (clm_role)MIN(role, CLM_STATUS);
    clm_numbers shape = numbers(p);
    tensor->facts.shape = shape.at;
    tensor->facts.rank = shape.count;
    tensor->facts.dtype = keyword(p);
    tensor->storage = keyword(p);
    tensor->scope = keyword(p);
    skip_texts(p, 2); /* The layout and the reason. */
    tensor->elements = clm_u32(&p->in);
    tensor->width = clm_u32(&p->in);
    tensor->height = clm_u32(&p->in);
    tensor->slot = clm_u32(&p->in);
    tensor->offset = clm_u64(&p->in);
    if (p->version > 1) tensor->varying_axes = numbers(p);
    tensor->facts.varies = tensor->varying_axes.count > 0;
    if (role == CLM_CONSTANT) tensor->data = blob(p);
}

static void read_launch(parser *p, clm_launch *launch) {
    launch->kernel = clm_text(&p->in);
    launch->source = source(p);
    launch->arguments = numbers(p);
    launch->global_size = numbers(p);
    launch->local_size = numbers(p);
    launch->cooperative = clm_u32(&p->in) != 0;
    if (p->version > 2) launch->numbers = numbers(p);
}

static void read_step(parser *p, clm_step *step) {
    step->name = clm_text(&p->in);
    const char *backend = keyword(p);
    skip_text_list(p); /* The nodes. */
    skip_text_list(p); /* The ops. */
    step->reads = numbers(p);
    step->writes = numbers(p);
    step->is_clml = !strcmp(backend, "clml");
    if (step->is_clml) {
        step->program = blob(p);
        step->labels = list(p, &step->label_count, LABEL_BYTES, sizeof *step->labels);
        for (size_t i = 0; i < step->label_count; i++) {
            step->labels[i] = clm_text(&p->in);
            skip_text_list(p);
            skip_text_list(p);
        }
        return;
    }
    if (strcmp(backend, "opencl")) clm_refuse(&p->in, "a step has an unknown backend");
    skip_texts(p, 1); /* The template. */
    step->launches = list(p, &step->launch_count, LAUNCH_BYTES, sizeof *step->launches);
    for (size_t i = 0; i < step->launch_count; i++) read_launch(p, &step->launches[i]);
}

static void read_plan(parser *p, clm_plan *plan, size_t most_fallbacks) {
    skip_texts(p, 2); /* The target and the precision. */
    plan->tensors = list(p, &plan->tensor_count, TENSOR_BYTES, sizeof *plan->tensors);
    for (size_t i = 0; i < plan->tensor_count; i++) read_tensor(p, &plan->tensors[i]);
    plan->inputs = numbers(p);
    plan->outputs = numbers(p);
    plan->steps = list(p, &plan->step_count, STEP_BYTES, sizeof *plan->steps);
    for (size_t i = 0; i < plan->step_count; i++) read_step(p, &plan->steps[i]);
    if (p->version > 1) plan->faults = list(p, &plan->fault_count, TEXT_BYTES, sizeof *plan->faults);
    for (size_t i = 0; i < plan->fault_count; i++) plan->faults[i] = clm_text(&p->in);
    skip_texts(p, 1); /* The notes. */
    size_t fallbacks;
    plan->fallback = list(p, &fallbacks, STEP_BYTES, sizeof *plan->fallback);
    if (fallbacks > most_fallbacks)
        clm_refuse(&p->in, "it has several fallback plans");
    else if (fallbacks)
        read_plan(p, plan->fallback, 0);
}

static clmlc_status damaged(const char *name, const char *fault) {
    return clm_fail(CLMLC_ERROR_ARTIFACT, "%s is damaged: %s. Copy it or compile the model again.",
                    name, fault);
}

static clmlc_status decode(clmlc_model *model, clm_bytes content, const char *name) {
    if (content.size < HEADER_BYTES || memcmp(content.data, magic, sizeof magic))
        return clm_fail(CLMLC_ERROR_ARTIFACT,
                        "%s is not a .clmlc file. Make one with `clmlc compile`.", name);
    clm_reader file = {content, NULL};
    clm_take(&file, sizeof magic);
    uint32_t version = clm_u32(&file), checksum = clm_u32(&file);
    uint64_t size = clm_u64(&file), blobs_start = clm_u64(&file);
    if (!version || version > FORMAT_VERSION)
        return clm_fail(CLMLC_ERROR_ARTIFACT,
                        "%s has format version %u, and this runtime reads versions 1 to %d. "
                        "Upgrade the runtime, or compile the model again.",
                        name, (unsigned)version, FORMAT_VERSION);
    if (size != content.size) return damaged(name, "its size is wrong");
    if (clm_crc32(file.left) != checksum) return damaged(name, "its checksum is wrong");
    if (blobs_start % BLOB_ALIGNMENT || blobs_start < HEADER_BYTES || blobs_start > size)
        return damaged(name, "its header is wrong");

    clm_bytes tables = clm_take(&file, blobs_start - HEADER_BYTES);
    parser p = {.blobs = file.left, .version = version, .model = model};
    p.in.left = copy_of(&p, tables.data, tables.size);
    model->name = (const char *)copy_of(&p, name, strlen(name)).data;
    model->checksum = checksum;
    read_plan(&p, &model->plan, 1);
    if (p.in.left.size >= BLOB_ALIGNMENT) clm_refuse(&p.in, "its header is wrong");
    if (p.in.fault == no_memory) return clm_out_of_memory();
    return p.in.fault ? damaged(name, p.in.fault) : clm_validate(&model->plan);
}

static clmlc_status create(clm_bytes content, const char *name, clmlc_model **out) {
    clmlc_model *model = calloc(1, sizeof *model);
    if (!model) return clm_out_of_memory();
    model->references = 1;
    clmlc_status status = decode(model, content, name);
    if (status)
        clmlc_model_release(model);
    else
        *out = model;
    return status;
}

clmlc_status clmlc_model_open(const char *path, clmlc_model **out) {
    NEED(out);
    *out = NULL;
    NEED(path);
    clm_mapping mapping;
    if (!clm_map_file(path, &mapping))
        return clm_fail(CLMLC_ERROR_ARTIFACT, "Cannot read %s: %s. Check the path.", path,
                        strerror(errno));
    clmlc_status status = create(mapping.bytes, path, out);
    if (*out)
        (*out)->mapping = mapping;
    else
        clm_unmap_file(&mapping);
    return status;
}

clmlc_status clmlc_model_from_memory(const void *data, size_t bytes, clmlc_model **out) {
    NEED(out);
    *out = NULL;
    NEED(data);
    return create((clm_bytes){data, bytes}, "The model", out);
}

clmlc_status clm_check_file(const clmlc_model *model, bool reads_all) {
    clm_reader file = {model->mapping.bytes, NULL};
    if (!file.left.size) return CLMLC_OK;
    clm_take(&file, HEADER_BYTES);
    if (!clm_has_shrunk(&model->mapping) && (!reads_all || clm_crc32(file.left) == model->checksum))
        return CLMLC_OK;
    return clm_fail(CLMLC_ERROR_ARTIFACT, "%s has changed since it was opened. Open it again.",
                    model->name);
}

void clmlc_model_release(clmlc_model *model) {
    if (!model) return;
    clm_unmap_file(&model->mapping);
    clm_drop_model(model);
}

void clm_drop_model(clmlc_model *model) {
    if (clm_add(&model->references, -1)) return;
    for (clm_block *next; model->blocks; model->blocks = next) {
        next = model->blocks->next;
        free(model->blocks);
    }
    free(model);
}

static const clmlc_tensor *facts(const clm_plan *plan, clm_numbers tensors, size_t index) {
    return index < tensors.count ? &plan->tensors[tensors.at[index]].facts : NULL;
}

const clmlc_tensor *clmlc_model_input(const clmlc_model *model, size_t index) {
    return model ? facts(&model->plan, model->plan.inputs, index) : NULL;
}

const clmlc_tensor *clmlc_model_output(const clmlc_model *model, size_t index) {
    return model ? facts(&model->plan, model->plan.outputs, index) : NULL;
}
