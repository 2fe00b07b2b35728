/* The part of OpenCL 1.2 that the runtime calls. The NDK has no OpenCL header or library. */
#ifndef CLM_OPENCL_H
#define CLM_OPENCL_H

#include "error.h"

#ifdef _WIN32
#define CL_CALL __stdcall
#else
#define CL_CALL
#endif

typedef int32_t cl_int;
typedef uint32_t cl_uint;
typedef uint64_t cl_ulong;
typedef struct _cl_platform_id *cl_platform_id;
typedef struct _cl_device_id *cl_device_id;
typedef struct _cl_context *cl_context;
typedef struct _cl_command_queue *cl_command_queue;
typedef struct _cl_mem *cl_mem;
typedef struct _cl_program *cl_program;
typedef struct _cl_kernel *cl_kernel;
typedef struct _cl_event *cl_event;

typedef struct cl_image_format {
    cl_uint order, type;
} cl_image_format;

typedef struct cl_image_desc {
    cl_uint type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    cl_uint mip_levels, samples;
    cl_mem buffer;
} cl_image_desc;

enum {
    CL_COMPLETE = 0,
    CL_DEVICE_TYPE_GPU = 1 << 2,
    CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE = 1 << 0,
    CL_QUEUE_PROFILING_ENABLE = 1 << 1,
    CL_MEM_READ_WRITE = 1 << 0,
    CL_MEM_WRITE_ONLY = 1 << 1,
    CL_MEM_READ_ONLY = 1 << 2,
    CL_MEM_ALLOC_HOST_PTR = 1 << 4,
    CL_MEM_COPY_HOST_PTR = 1 << 5,
    CL_MAP_READ = 1 << 0,
    CL_MAP_WRITE = 1 << 1,
    CL_PLATFORM_VERSION = 0x0901,
    CL_PLATFORM_NAME = 0x0902,
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002,
    CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
    CL_DEVICE_MAX_WORK_ITEM_SIZES = 0x1005,
    CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
    CL_DEVICE_IMAGE2D_MAX_WIDTH = 0x1011,
    CL_DEVICE_IMAGE2D_MAX_HEIGHT = 0x1012,
    CL_DEVICE_IMAGE_SUPPORT = 0x1016,
    CL_DEVICE_MEM_BASE_ADDR_ALIGN = 0x1019,
    CL_DEVICE_GLOBAL_MEM_SIZE = 0x101F,
    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
    CL_DEVICE_NAME = 0x102B,
    CL_DRIVER_VERSION = 0x102D,
    CL_DEVICE_VERSION = 0x102F,
    CL_DEVICE_EXTENSIONS = 0x1030,
    CL_DEVICE_PLATFORM = 0x1031,
    CL_DEVICE_HOST_UNIFIED_MEMORY = 0x1035,
    CL_DEVICE_IMAGE_PITCH_ALIGNMENT = 0x104A,
    CL_DEVICE_IMAGE_BASE_ADDRESS_ALIGNMENT = 0x104B,
    CL_CONTEXT_PLATFORM = 0x1084,
    CL_QUEUE_CONTEXT = 0x1090,
    CL_QUEUE_DEVICE = 0x1091,
    CL_QUEUE_PROPERTIES = 0x1093,
    CL_RGBA = 0x10B5,
    CL_UNSIGNED_INT32 = 0x10DC,
    CL_HALF_FLOAT = 0x10DD,
    CL_FLOAT = 0x10DE,
    CL_MEM_OBJECT_BUFFER = 0x10F0,
    CL_MEM_OBJECT_IMAGE2D = 0x10F1,
    CL_MEM_TYPE = 0x1100,
    CL_MEM_FLAGS = 0x1101,
    CL_MEM_SIZE = 0x1102,
    CL_MEM_CONTEXT = 0x1106,
    CL_MEM_ASSOCIATED_MEMOBJECT = 0x1107,
    CL_MEM_OFFSET = 0x1108,
    CL_PROGRAM_BINARY_SIZES = 0x1165,
    CL_PROGRAM_BINARIES = 0x1166,
    CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_KERNEL_WORK_GROUP_SIZE = 0x11B0,
    CL_KERNEL_LOCAL_MEM_SIZE = 0x11B2,
    CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3,
    CL_BUFFER_CREATE_TYPE_REGION = 0x1220,
    CL_PROFILING_COMMAND_START = 0x1282,
    CL_PROFILING_COMMAND_END = 0x1283,
    /* Qualcomm's, as the open-source engines MNN and MACE use them. The values of a hint (high,
     * normal, low) follow its property. */
    CL_CONTEXT_PERF_HINT_QCOM = 0x40C2,
    CL_CONTEXT_PRIORITY_HINT_QCOM = 0x40C9,
    CL_DEVICE_RECORDABLE_QUEUE_MAX_SIZE = 0x41DE,
    CL_QUEUE_RECORDABLE_QCOM = 0x40000000
};

#define CL_QUERY cl_uint, size_t, void *, size_t *
#define CL_EVENTS cl_uint, const cl_event *, cl_event *
#define CL_FUNCTIONS(X)                                                                            \
    X(cl_int, GetPlatformIDs, cl_uint, cl_platform_id *, cl_uint *)                                \
    X(cl_int, GetPlatformInfo, cl_platform_id, CL_QUERY)                                           \
    X(void *, GetExtensionFunctionAddressForPlatform, cl_platform_id, const char *)                \
    X(cl_int, GetDeviceIDs, cl_platform_id, cl_ulong, cl_uint, cl_device_id *, cl_uint *)          \
    X(cl_int, GetDeviceInfo, cl_device_id, CL_QUERY)                                               \
    X(cl_context, CreateContext, const intptr_t *, cl_uint, const cl_device_id *, void *, void *,  \
      cl_int *)                                                                                    \
    X(cl_int, RetainContext, cl_context)                                                           \
    X(cl_int, ReleaseContext, cl_context)                                                          \
    X(cl_command_queue, CreateCommandQueue, cl_context, cl_device_id, cl_ulong, cl_int *)          \
    X(cl_int, GetCommandQueueInfo, cl_command_queue, CL_QUERY)                                     \
    X(cl_int, RetainCommandQueue, cl_command_queue)                                                \
    X(cl_int, ReleaseCommandQueue, cl_command_queue)                                               \
    X(cl_int, Flush, cl_command_queue)                                                             \
    X(cl_int, Finish, cl_command_queue)                                                            \
    X(cl_mem, CreateBuffer, cl_context, cl_ulong, size_t, void *, cl_int *)                        \
    X(cl_mem, CreateSubBuffer, cl_mem, cl_ulong, cl_uint, const void *, cl_int *)                  \
    X(cl_mem, CreateImage, cl_context, cl_ulong, const cl_image_format *, const cl_image_desc *,   \
      void *, cl_int *)                                                                            \
    X(cl_int, GetMemObjectInfo, cl_mem, CL_QUERY)                                                  \
    X(cl_int, RetainMemObject, cl_mem)                                                             \
    X(cl_int, ReleaseMemObject, cl_mem)                                                            \
    X(cl_program, CreateProgramWithSource, cl_context, cl_uint, const char **, const size_t *,     \
      cl_int *)                                                                                    \
    X(cl_program, CreateProgramWithBinary, cl_context, cl_uint, const cl_device_id *,              \
      const size_t *, const unsigned char **, cl_int *, cl_int *)                                  \
    X(cl_int, BuildProgram, cl_program, cl_uint, const cl_device_id *, const char *, void *,       \
      void *)                                                                                      \
    X(cl_int, GetProgramInfo, cl_program, CL_QUERY)                                                \
    X(cl_int, GetProgramBuildInfo, cl_program, cl_device_id, CL_QUERY)                             \
    X(cl_int, RetainProgram, cl_program)                                                           \
    X(cl_int, ReleaseProgram, cl_program)                                                          \
    X(cl_kernel, CreateKernel, cl_program, const char *, cl_int *)                                 \
    X(cl_int, GetKernelWorkGroupInfo, cl_kernel, cl_device_id, CL_QUERY)                           \
    X(cl_int, SetKernelArg, cl_kernel, cl_uint, size_t, const void *)                              \
    X(cl_int, ReleaseKernel, cl_kernel)                                                            \
    X(cl_int, EnqueueNDRangeKernel, cl_command_queue, cl_kernel, cl_uint, const size_t *,          \
      const size_t *, const size_t *, CL_EVENTS)                                                   \
    X(cl_int, EnqueueReadBuffer, cl_command_queue, cl_mem, cl_uint, size_t, size_t, void *,        \
      CL_EVENTS)                                                                                   \
    X(cl_int, EnqueueWriteBuffer, cl_command_queue, cl_mem, cl_uint, size_t, size_t, const void *, \
      CL_EVENTS)                                                                                   \
    X(cl_int, EnqueueFillBuffer, cl_command_queue, cl_mem, const void *, size_t, size_t, size_t,   \
      CL_EVENTS)                                                                                   \
    X(cl_int, EnqueueCopyBuffer, cl_command_queue, cl_mem, cl_mem, size_t, size_t, size_t,         \
      CL_EVENTS)                                                                                   \
    X(cl_int, EnqueueWriteImage, cl_command_queue, cl_mem, cl_uint, const size_t *,                \
      const size_t *, size_t, size_t, const void *, CL_EVENTS)                                     \
    X(void *, EnqueueMapBuffer, cl_command_queue, cl_mem, cl_uint, cl_ulong, size_t, size_t,       \
      CL_EVENTS, cl_int *)                                                                         \
    X(cl_int, EnqueueUnmapMemObject, cl_command_queue, cl_mem, void *, CL_EVENTS)                  \
    X(cl_int, WaitForEvents, cl_uint, const cl_event *)                                            \
    X(cl_int, GetEventInfo, cl_event, CL_QUERY)                                                    \
    X(cl_int, GetEventProfilingInfo, cl_event, CL_QUERY)                                           \
    X(cl_int, ReleaseEvent, cl_event)

typedef struct clm_opencl {
#define DECLARE(result, name, ...) result(CL_CALL *name)(__VA_ARGS__);
    CL_FUNCTIONS(DECLARE)
#undef DECLARE
} clm_opencl;

/* Valid once clm_load_opencl has succeeded. */
extern clm_opencl clm_cl;
#define cl clm_cl

clmlc_status clm_load_opencl(void);
/* drivers.c. Adds a line to the message for each installed driver that cannot be loaded. */
void clm_explain_drivers(void);
/* A forked child has lost the driver's threads, so it must not call it, not even to release. */
bool clm_has_inherited_driver(void);
clmlc_status clm_check_process(void);
void *clm_opencl_symbol(const char *name);
/* A function that is not in the table, or NULL. */
void *clm_extension_function(cl_platform_id platform, const char *name);
/* CLMLC_OK for CL_SUCCESS. `action` completes "OpenCL failed to". */
clmlc_status clm_check(cl_int code, const char *action);

#endif
