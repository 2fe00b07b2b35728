/* Finds CLML in the OpenCL driver and agrees on a version. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

#define NEWEST (CL_QCOM_ML_OPS_H_MAJOR_VERSION < 5 ? CL_QCOM_ML_OPS_H_MAJOR_VERSION : 5)
#define MOST_VERSIONS 64

int say(char *message, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, CLMLC_CLML_MESSAGE, format, arguments);
  va_end(arguments);
  return -1;
}

int is_switched_on(const char *variable) {
  const char *value = getenv(variable);
  return value && *value && strcmp(value, "0");
}

int driver_has(const driver *d, const char *extension) {
  size_t length = strlen(extension);
  for (const char *at = d->extensions; (at = strstr(at, extension)); at += length)
    if ((at == d->extensions || at[-1] == ' ') && (!at[length] || at[length] == ' ')) return 1;
  return 0;
}

void *driver_extension_function(const driver *d, const char *name) {
  void *found = d->find(d->library, name);
  cl_platform_id platform;
  if (found || d->clGetDeviceInfo(d->device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL))
    return found;
  return d->clGetExtensionFunctionAddressForPlatform(platform, name);
}

static int choose_version(driver *d, char *message) {
  __typeof__(clQueryMLInterfaceVersionsQCOM) *query =
      driver_extension_function(d, "clQueryMLInterfaceVersionsQCOM");
  __typeof__(clGetMLInterfaceQCOM) *get = driver_extension_function(d, "clGetMLInterfaceQCOM");
  if (!query || !get)
    return say(message, "the driver lists CLML but lacks its entry points: %s is missing",
               query ? "clGetMLInterfaceQCOM" : "clQueryMLInterfaceVersionsQCOM");

  cl_int majors[MOST_VERSIONS] = {0}, minors[MOST_VERSIONS] = {0}, minor = 0;
  cl_uint count = 0;
  CHECK("the version query", query(NULL, NULL, 0, &count));
  if (!count || count > MOST_VERSIONS)
    return say(message, "the version query lists %u versions", count);
  CHECK("the version query", query(majors, minors, count, NULL));
  for (cl_uint i = 0; i < count; i++) {
    /* A newer driver is asked for our newest table, as TVM does. */
    cl_int major = majors[i] < NEWEST ? majors[i] : NEWEST;
    cl_int its_minor = majors[i] == major ? minors[i] : 0;
    if (major > d->version || (major == d->version && its_minor > minor)) {
      d->version = major;
      minor = its_minor;
    }
  }
  if (d->version) get((void *)&d->table, d->version, minor);
  return d->table ? 0 : say(message, "the driver gave no table for CLML V%d", d->version);
}

int driver_open(driver *d, char *message) {
#define FIND(name) \
  if (!(d->name = d->find(d->library, #name))) return say(message, "OpenCL lacks " #name);
  OPENCL_FUNCTIONS(FIND)
  size_t size = 0;
  CHECK("clGetDeviceInfo", d->clGetDeviceInfo(d->device, CL_DEVICE_EXTENSIONS, 0, NULL, &size));
  CHECK_ALLOCATED(d->extensions = calloc(size + 1, 1));
  CHECK("clGetDeviceInfo",
        d->clGetDeviceInfo(d->device, CL_DEVICE_EXTENSIONS, size, d->extensions, NULL));
  if (!driver_has(d, "cl_qcom_ml_ops"))
    return say(message, "the device has no cl_qcom_ml_ops extension");
  return choose_version(d, message);
}
