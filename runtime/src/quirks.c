/* What each driver can be trusted with. clmlc/runtime/quirks.py has the same rules, and the
 * reasons for them. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "plan.h"
#include "workspace.h"

enum { FIRST_SOUND_POWERVR_DRIVER = 24, FIRST_PARALLEL_ADRENO = 700, PHONE_BUILD_THREADS = 4 };

static const unsigned long bifrost_models[] = {31, 51, 52, 71, 72, 76};

/* The number that follows `prefix` at once in the device's name, or 0. */
static unsigned long number_after(const clm_device *device, const char *prefix) {
    const char *at = strstr(device->name, prefix);
    if (!at || !isdigit((unsigned char)*(at += strlen(prefix)))) return 0;
    return strtoul(at, NULL, 10);
}

static bool divides(cl_uint alignment, cl_uint ours) { return alignment && ours % alignment == 0; }

static bool corrupts_image_views(const clm_device *device) {
    for (size_t i = 0; i < COUNT(bifrost_models); i++)
        if (number_after(device, "Mali-G") == bifrost_models[i]) return true;
    return number_after(device, "Mali-T") ||
           (strstr(device->label, "PowerVR") &&
            strtoul(device->driver, NULL, 10) < FIRST_SOUND_POWERVR_DRIVER);
}

bool clm_allows_arena(const clm_device *device, bool with_images) {
    if (!strcmp(clm_environment("CLMLC_ARENA"), "0") ||
        !clm_has_extension(device, "cl_khr_image2d_from_buffer") ||
        !divides(device->base_alignment_bits, CLM_ARENA_ALIGNMENT * 8))
        return false;
    return !with_images || (divides(device->pitch_alignment, CLM_PITCH_ALIGNMENT) &&
                            divides(device->image_base_alignment, CLM_PITCH_ALIGNMENT) &&
                            !corrupts_image_views(device));
}

static size_t safe_build_threads(const clm_device *device) {
    const clmlc_device *facts = &device->facts;
    if (!strcmp(facts->kind, "adreno")) {
        bool is_recent = facts->adreno_model >= FIRST_PARALLEL_ADRENO || number_after(device, " X");
        return is_recent ? PHONE_BUILD_THREADS : 1;
    }
    bool is_proven = strstr(facts->platform, "NVIDIA") ||
                     strstr(facts->platform, "Portable Computing Language") ||
                     (strstr(facts->platform, "Intel") && !strcmp(facts->kind, "gpu"));
    return is_proven ? CLM_MOST_THREADS : 1;
}

clmlc_status clm_build_threads(const clm_device *device, size_t *threads) {
    const char *asked = clm_environment("CLMLC_BUILD_THREADS");
    *threads = *asked ? strtoul(asked, NULL, 10) : MIN(safe_build_threads(device), clm_cores());
    if (*threads && *threads <= CLM_MOST_THREADS && !asked[strspn(asked, "0123456789")])
        return CLMLC_OK;
    return clm_fail(CLMLC_ERROR_ARGUMENT,
                    "CLMLC_BUILD_THREADS must be a whole number from 1 to %d, not '%.200s'.",
                    CLM_MOST_THREADS, asked);
}
