/* Describes the OpenCL devices and chooses one, by the rules of the Python runtime. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "workspace.h"

enum { MOST_PLATFORMS = 32, MOST_DEVICES = 64, MOST_DIMENSIONS = 16 };

static const char *const kinds_by_preference[] = {"adreno", "gpu", "cpu"};

#define QUERY(id, name, value) cl.GetDeviceInfo(id, name, sizeof(value), &(value), NULL)

static void trim(char *text) {
    size_t start = strspn(text, " \t\r\n"), end = strlen(text);
    while (end > start && isspace((unsigned char)text[end - 1])) end--;
    memmove(text, text + start, end - start);
    text[end - start] = '\0';
}

static void lower(char *text) {
    for (; *text; text++) *text = (char)tolower((unsigned char)*text);
}

static bool is_number(const char *text) { return *text && !text[strspn(text, "0123456789")]; }

static uint32_t three_digits(const char *text) {
    bool whole = strspn(text, "0123456789") == 3 && !isalpha((unsigned char)text[3]);
    return whole ? (uint32_t)strtoul(text, NULL, 10) : 0;
}

/* Many Adreno drivers give the model in the version string only; Mesa calls it FD740. */
static uint32_t adreno_model(const char *identity) {
    uint32_t model = 0;
    for (const char *at = identity; *at && !model; at++) {
        if (!strncmp(at, "Adreno", 6)) model = three_digits(at + strcspn(at, "0123456789"));
        if (!strncmp(at, "FD", 2) && (at == identity || !isalnum((unsigned char)at[-1])))
            model = three_digits(at + 2);
    }
    return model;
}

static void describe_identity(clm_device *device) {
    char version[500] = "", driver[500] = "", platform_version[500] = "", identity[1024];
    cl_ulong type = 0;
    QUERY(device->id, CL_DEVICE_TYPE, type);
    QUERY(device->id, CL_DEVICE_NAME, device->name);
    QUERY(device->id, CL_DEVICE_VERSION, version);
    QUERY(device->id, CL_DRIVER_VERSION, driver);
    cl.GetPlatformInfo(device->platform, CL_PLATFORM_NAME, sizeof device->platform_name,
                       device->platform_name, NULL);
    cl.GetPlatformInfo(device->platform, CL_PLATFORM_VERSION, sizeof platform_version,
                       platform_version, NULL);
    trim(device->name);
    trim(device->platform_name);
    snprintf(device->driver, sizeof device->driver, "%s / %s", driver, platform_version);
    snprintf(device->label, sizeof device->label, "%s (%s)", device->name, device->platform_name);
    snprintf(identity, sizeof identity, "%s %s", device->name, version);

    clmlc_device *facts = &device->facts;
    facts->name = device->name;
    facts->platform = device->platform_name;
    facts->driver = device->driver;
    facts->adreno_model = adreno_model(identity);
    facts->kind = type & CL_DEVICE_TYPE_GPU ? "gpu" : "cpu";
    if (facts->adreno_model || strstr(identity, "Adreno")) facts->kind = "adreno";
    cl_uint is_unified = 0;
    QUERY(device->id, CL_DEVICE_HOST_UNIFIED_MEMORY, is_unified);
    device->is_discrete = !strcmp(facts->kind, "gpu") && !is_unified;
}

static void describe_limits(clm_device *device) {
    clmlc_device *facts = &device->facts;
    size_t group = 1, width = 0, height = 0, sides[MOST_DIMENSIONS] = {0};
    cl_uint has_images = 0;
    QUERY(device->id, CL_DEVICE_MAX_COMPUTE_UNITS, facts->compute_units);
    QUERY(device->id, CL_DEVICE_LOCAL_MEM_SIZE, facts->local_bytes);
    QUERY(device->id, CL_DEVICE_MAX_MEM_ALLOC_SIZE, facts->max_allocation);
    QUERY(device->id, CL_DEVICE_GLOBAL_MEM_SIZE, facts->memory_bytes);
    QUERY(device->id, CL_DEVICE_MEM_BASE_ADDR_ALIGN, device->base_alignment_bits);
    QUERY(device->id, CL_DEVICE_IMAGE_PITCH_ALIGNMENT, device->pitch_alignment);
    QUERY(device->id, CL_DEVICE_IMAGE_BASE_ADDRESS_ALIGNMENT, device->image_base_alignment);
    QUERY(device->id, CL_DEVICE_MAX_WORK_GROUP_SIZE, group);
    QUERY(device->id, CL_DEVICE_MAX_WORK_ITEM_SIZES, sides);
    QUERY(device->id, CL_DEVICE_IMAGE_SUPPORT, has_images);
    QUERY(device->id, CL_DEVICE_IMAGE2D_MAX_WIDTH, width);
    QUERY(device->id, CL_DEVICE_IMAGE2D_MAX_HEIGHT, height);
    facts->max_work_group = group;
    facts->max_image_side = has_images ? MIN(width, height) : 0;
    for (int axis = 0; axis < 3; axis++) device->max_item_sizes[axis] = MAX(sides[axis], 1);
}

clmlc_status clm_describe_device(cl_device_id id, clm_device *device) {
    *device = (clm_device){.id = id};
    size_t size = 0;
    TRY(clm_check(QUERY(id, CL_DEVICE_PLATFORM, device->platform), "describe the device"));
    TRY(clm_check(cl.GetDeviceInfo(id, CL_DEVICE_EXTENSIONS, 0, NULL, &size), "list extensions"));
    if (!(device->facts.extensions = device->extensions = calloc(size + 1, 1)))
        return clm_out_of_memory();
    cl.GetDeviceInfo(id, CL_DEVICE_EXTENSIONS, size, device->extensions, NULL);
    describe_identity(device);
    describe_limits(device);
    return CLMLC_OK;
}

bool clm_has_extension(const clm_device *device, const char *name) {
    size_t length = strlen(name);
    for (const char *at = device->extensions; (at = strstr(at, name)) != NULL; at += length)
        if ((at == device->extensions || at[-1] == ' ') && (!at[length] || at[length] == ' '))
            return true;
    return false;
}

static size_t kind_index(const char *kind) {
    size_t index = 0;
    while (index < COUNT(kinds_by_preference) && strcmp(kind, kinds_by_preference[index])) index++;
    return index;
}

/* Lower is better. Windows lists an Adreno a second time, with one compute unit. */
static uint64_t rank(const clm_device *device) {
    uint64_t flaws = kind_index(device->facts.kind) * 4u + !device->facts.max_image_side * 2u +
                     !clm_has_extension(device, "cl_khr_fp16");
    return flaws << 32 | (UINT32_MAX - device->facts.compute_units);
}

static size_t list_ids(cl_device_id ids[MOST_DEVICES]) {
    cl_platform_id platforms[MOST_PLATFORMS];
    cl_uint platform_count = 0, count = 0;
    if (cl.GetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count)) return 0;
    for (size_t i = 0; i < MIN(platform_count, MOST_PLATFORMS) && count < MOST_DEVICES; i++) {
        cl_uint room = MOST_DEVICES - count, found = 0;
        /* Two loaders can list one platform twice. */
        bool is_new = true;
        for (size_t j = 0; j < i; j++) is_new &= platforms[j] != platforms[i];
        if (is_new && !cl.GetDeviceIDs(platforms[i], UINT32_MAX, room, ids + count, &found))
            count += MIN(found, room);
    }
    return count;
}

static bool matches(const clm_device *device, const char *wanted) {
    const char *kind = device->facts.kind;
    if (kind_index(wanted) < COUNT(kinds_by_preference))
        return !strcmp(wanted, kind) || (!strcmp(wanted, "gpu") && !strcmp(kind, "adreno"));
    if (is_number(wanted)) return device->facts.adreno_model == strtoul(wanted, NULL, 10);
    char label[sizeof device->label];
    memcpy(label, device->label, sizeof label);
    lower(label);
    return strstr(label, strcmp(wanted, "pocl") ? wanted : "portable computing language") != NULL;
}

static clmlc_status pick(const clm_device **ranked, size_t count, const char *request,
                         cl_device_id *id) {
    char wanted[256];
    snprintf(wanted, sizeof wanted, "%s", request);
    trim(wanted);
    lower(wanted);
    size_t index = is_number(wanted) ? strtoul(wanted, NULL, 10) : count;
    if (index >= count)
        for (index = 0; index < count && !matches(ranked[index], wanted);) index++;
    if (index < count) {
        *id = ranked[index]->id;
        return CLMLC_OK;
    }
    clm_fail(CLMLC_ERROR_DEVICE,
             "No OpenCL device matches '%s'. Set CLMLC_DEVICE to adreno, gpu, cpu, an index, or "
             "part of one of these names:",
             request);
    for (size_t i = 0; i < count; i++) clm_explain("\n  %zu: %s", i, ranked[i]->label);
    return CLMLC_ERROR_DEVICE;
}

clmlc_status clm_choose_device(const char *request, cl_device_id *id) {
    cl_device_id ids[MOST_DEVICES];
    const clm_device *ranked[MOST_DEVICES];
    size_t count = list_ids(ids), usable = 0;
    clm_device *devices = calloc(count + 1, sizeof *devices);
    if (!devices) return clm_out_of_memory();
    for (size_t i = 0; i < count; i++) {
        if (clm_describe_device(ids[i], &devices[i])) continue;
        size_t place = usable++;
        for (; place && rank(ranked[place - 1]) > rank(&devices[i]); place--)
            ranked[place] = ranked[place - 1];
        ranked[place] = &devices[i];
    }
    clmlc_status status =
        usable ? pick(ranked, usable, request, id)
               : clm_fail(CLMLC_ERROR_DEVICE,
                          "No OpenCL device was found. Install the GPU's OpenCL driver.");
    if (status) clm_explain_drivers();
    for (size_t i = 0; i < count; i++) free(devices[i].extensions);
    free(devices);
    return status;
}
