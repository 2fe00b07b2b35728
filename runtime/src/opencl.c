/* Finds the system's OpenCL library. */
#include "opencl.h"

#include "system.h"

clm_opencl clm_cl;

static const char *const library_names[] = {
#if defined(_WIN32)
    "OpenCL.dll",
#elif defined(__APPLE__)
    "/System/Library/Frameworks/OpenCL.framework/OpenCL",
#elif defined(__ANDROID__)
#ifdef __LP64__
#define LIB "lib64"
#else
#define LIB "lib"
#endif
    "libOpenCL.so",
    "libOpenCL-pixel.so",
    "libOpenCL-car.so",
    "/vendor/" LIB "/libOpenCL.so",
    "/system/vendor/" LIB "/libOpenCL.so",
    "/system/" LIB "/libOpenCL.so",
    "/vendor/" LIB "/libOpenCL_adreno.so",
#else
    "libOpenCL.so.1",
    "libOpenCL.so",
#endif
};

static clm_mutex lock = CLM_MUTEX_INITIALIZER;
static bool is_loaded, has_empty_loader;
static long loading_process;
/* Never closed: drivers leave threads and exit handlers behind. */
static void *library;
static void *(*pixel_symbol)(const char *);

void *clm_opencl_symbol(const char *name) {
    return pixel_symbol ? pixel_symbol(name) : clm_symbol(library, name);
}

static void *open_vendor_library(const char *name) {
    char reason[CLM_REASON_BYTES];
    void *opened = clm_open_library(name, reason);
    if (opened) return opened;
    clm_explain("cannot be loaded: %s", reason);
#ifdef __ANDROID__
    /* The linker hides a vendor's libraries, unless they are loaded in the vendor's namespace. */
    enum { NOW = 2 };
    void *(*load)(const char *, int);
    void *support = clm_open_library("libvndksupport.so", reason);
    if (!support)
        clm_explain("\n    The vendor's namespace is out of reach: %s", reason);
    else if (!clm_set_function(&load, clm_symbol(support, "android_load_sphal_library")))
        clm_explain("\n    libvndksupport.so lacks android_load_sphal_library");
    else if (!(opened = load(name, NOW)))
        /* That function takes the linker's reason for its own log. */
        clm_explain("\n    Nor in the vendor's namespace; `logcat -s vndksupport` says why");
    else
        clm_explain("\n    The one in the vendor's namespace ");
#endif
    return opened;
}

/* If the library is of no use, adds the reason to the message. */
static bool try_library(const char *name) {
    clm_explain("\n  %.4096s ", name);
    if (!(library = open_vendor_library(name))) return false;
    /* Older Pixels must be told to enable OpenCL, and export its functions through a look-up. */
    void (*enable)(void);
    pixel_symbol = NULL;
    if (clm_set_function(&enable, clm_symbol(library, "enableOpenCL"))) {
        enable();
        clm_set_function(&pixel_symbol, clm_symbol(library, "loadOpenCLPointer"));
    }
    const char *missing = NULL;
#define RESOLVE(result, name, ...)                                                                 \
    if (!missing && !clm_set_function(&cl.name, clm_opencl_symbol("cl" #name)))                    \
        missing = "cl" #name;
    CL_FUNCTIONS(RESOLVE)
#undef RESOLVE
    if (missing) {
        clm_explain("is not OpenCL 1.2: it lacks %s", missing);
        return false;
    }
    cl_uint platforms = 0;
    cl_int code = cl.GetPlatformIDs(0, NULL, &platforms);
    if (!code && platforms) return true;
    clm_explain("has no platform (error %d)", (int)code);
    has_empty_loader = true;
    return false;
}

static clmlc_status load(void) {
    const char *chosen = clm_environment("CLMLC_OPENCL_LIBRARY");
    const char *const *names = *chosen ? &chosen : library_names;
    size_t count = *chosen ? 1 : COUNT(library_names);
    clm_fail(CLMLC_ERROR_DEVICE, "No OpenCL device was found:");
    for (size_t i = 0; i < count; i++) {
        if (!try_library(names[i])) continue;
        clm_clear_error();
        return CLMLC_OK;
    }
    if (has_empty_loader) clm_explain_drivers();
#ifdef __ANDROID__
    clm_explain("\nAn app must name libOpenCL.so in a <uses-native-library> of its manifest, and "
                "must not package a copy of it.");
#else
    clm_explain("\nInstall the GPU's OpenCL driver, or set CLMLC_OPENCL_LIBRARY to its library.");
#endif
    return CLMLC_ERROR_DEVICE;
}

bool clm_has_inherited_driver(void) {
    long process = clm_add(&loading_process, 0);
    return process && process != clm_process();
}

clmlc_status clm_check_process(void) {
    if (!clm_has_inherited_driver()) return CLMLC_OK;
    return clm_fail(CLMLC_ERROR_DEVICE,
                    "This process was forked from one that had opened OpenCL, whose drivers do not "
                    "survive that. Fork before the first clmlc_workspace_create, or call exec.");
}

clmlc_status clm_load_opencl(void) {
    TRY(clm_check_process());
    clm_lock(&lock);
    if (!clm_add(&loading_process, 0)) clm_add(&loading_process, clm_process());
    clmlc_status status = is_loaded ? CLMLC_OK : load();
    is_loaded = !status;
    clm_unlock(&lock);
    return status;
}

void *clm_extension_function(cl_platform_id platform, const char *name) {
    void *address = cl.GetExtensionFunctionAddressForPlatform(platform, name);
    return address ? address : clm_opencl_symbol(name);
}

clmlc_status clm_check(cl_int code, const char *action) {
    if (!code) return CLMLC_OK;
    return clm_fail(CLMLC_ERROR_DEVICE,
                    "OpenCL failed to %s: error %d. Free device memory, update the driver, or "
                    "choose another device with CLMLC_DEVICE.",
                    action, (int)code);
}
