/* An OpenCL loader drops, in silence, the drivers that it cannot load. This loads them again. */
#include <stdio.h>
#include <string.h>

#include "opencl.h"
#include "system.h"

#ifdef _WIN32
/* The registry names the drivers here. */
void clm_explain_drivers(void) {}

#else
#include <dirent.h>

/* The name ends at any of `ends`. Returns its length. */
static size_t explain_driver(const char *text, const char *ends) {
    char name[CLM_PATH_BYTES], reason[CLM_REASON_BYTES];
    size_t length = strcspn(text, ends);
    if (!length) return 0;
    snprintf(name, sizeof name, "%.*s", (int)length, text);
    void *library = clm_open_library(name, reason);
    if (!library)
        clm_explain("\n  The driver %s cannot be loaded: %s", name, reason);
    else if (!clm_symbol(library, "clGetExtensionFunctionAddress"))
        clm_explain("\n  The driver %s lacks clGetExtensionFunctionAddress", name);
    return length;
}

static void explain_icd_file(const char *folder, const char *name) {
    char path[CLM_PATH_BYTES], line[CLM_PATH_BYTES];
    const char *extension = strrchr(name, '.');
    if (!extension || strcmp(extension, ".icd") ||
        snprintf(path, sizeof path, "%s/%s", folder, name) >= CLM_PATH_BYTES)
        return;
    FILE *stream = fopen(path, "r");
    if (!stream) return;
    if (fgets(line, sizeof line, stream)) explain_driver(line, "\n");
    fclose(stream);
}

void clm_explain_drivers(void) {
    for (const char *at = clm_environment("OCL_ICD_FILENAMES"); *at; at += *at == ':')
        at += explain_driver(at, ":");
    const char *chosen = clm_environment("OCL_ICD_VENDORS");
    const char *folder = *chosen ? chosen : "/etc/OpenCL/vendors";
    DIR *listing = opendir(folder);
    if (!listing) return;
    for (struct dirent *entry; (entry = readdir(listing)) != NULL;)
        explain_icd_file(folder, entry->d_name);
    closedir(listing);
}
#endif
