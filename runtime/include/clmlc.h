/* clmlc's C runtime: runs a .clmlc file with OpenCL, which it finds at run time.
 *
 *     clmlc_workspace *workspace = NULL;
 *     clmlc_model *model = NULL;
 *     clmlc_module *module = NULL;
 *     if (clmlc_workspace_create(NULL, &workspace) ||
 *         clmlc_model_open("resnet18.clmlc", &model) ||
 *         clmlc_module_load(workspace, model, &module) ||
 *         clmlc_set_input(module, 0, image, sizeof image) ||
 *         clmlc_run(module) ||
 *         clmlc_get_output(module, 0, scores, sizeof scores))
 *         fprintf(stderr, "%s\n", clmlc_last_error());
 *     clmlc_module_release(module);
 *     clmlc_model_release(model);
 *     clmlc_workspace_release(workspace);
 *
 * Threads may share workspaces and models. A module, with all its entries, serves one thread at a
 * time. Threads that take turns at it continue one stream, since it has one copy of the state:
 * load a module for each stream, or swap the state with clmlc_get_state and clmlc_set_state.
 *
 * Release each once, in any order and on any thread: a module keeps what it needs of its model and
 * its workspace, and a generator keeps its module. Releasing NULL does nothing.
 */
#ifndef CLMLC_H
#define CLMLC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(CLMLC_EXPORTS)
#define CLMLC_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define CLMLC_API __attribute__((visibility("default")))
#else
#define CLMLC_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* What cl_context, cl_command_queue and cl_mem point to, so that no OpenCL header is needed. */
struct _cl_context;
struct _cl_command_queue;
struct _cl_mem;

typedef enum clmlc_status {
    CLMLC_OK = 0,
    CLMLC_ERROR_ARGUMENT = 1, /* The call is wrong: a null pointer, an index, a size. */
    CLMLC_ERROR_ARTIFACT = 2, /* The file is unreadable, damaged or too new. */
    CLMLC_ERROR_DEVICE = 3,   /* There is no usable device, or it refused the work. */
    CLMLC_ERROR_MEMORY = 4,   /* The host is out of memory. */
    CLMLC_ERROR_RUN = 5,      /* A node met an index out of range, say, or overflowed a half. */
    CLMLC_ERROR_STATE = 6,    /* A failed run has lost a state. Set it or reset it. */
    CLMLC_ERROR_CONTEXT = 7,  /* The tokens do not fit a language model's context. */
    CLMLC_ERROR_CANCELLED = 8 /* clmlc_generator_cancel was called. */
} clmlc_status;

/* The cause and the remedy of this thread's last failure. */
CLMLC_API const char *clmlc_last_error(void);

/* A workspace holds the device, the context, the queue and the program cache. Make one, and load
 * every module on it. */
typedef struct clmlc_workspace clmlc_workspace;

typedef enum clmlc_hint {
    CLMLC_HINT_DEFAULT = 0,
    CLMLC_HINT_HIGH = 1,
    CLMLC_HINT_NORMAL = 2,
    CLMLC_HINT_LOW = 3
} clmlc_hint;

/* Zero is the default of every field but `size`. */
typedef struct clmlc_options {
    size_t size;                 /* sizeof(clmlc_options), so that later releases can add fields. */
    const char *device;          /* adreno, gpu, cpu, an index or part of a name; CLMLC_DEVICE. */
    const char *cache_directory; /* For built kernels; CLMLC_CACHE_DIR. An Android app needs it. */
    struct _cl_command_queue *queue; /* Your own in-order queue, to adopt with its context. */
    clmlc_hint performance;          /* Qualcomm's hints. Other drivers ignore them. */
    clmlc_hint priority;
    /* For a progress bar. Where clmlc_module_load finds `total` programs missing from the cache, it
     * calls this with `built` at 0, and again as each build ends, well or not. Calls come one at a
     * time, but on any thread. They must not load a module, or wait for a thread that does. */
    void (*on_build)(void *context, size_t built, size_t total);
    void *on_build_context;
} clmlc_options;

typedef struct clmlc_device {
    const char *name, *platform, *driver, *extensions;
    const char *kind;      /* "adreno", "gpu" or "cpu". */
    uint32_t adreno_model; /* 0 if unknown. */
    uint32_t compute_units;
    uint64_t max_work_group, local_bytes, max_image_side, max_allocation, memory_bytes;
} clmlc_device;

/* `options` may be NULL. */
CLMLC_API clmlc_status clmlc_workspace_create(const clmlc_options *options, clmlc_workspace **out);
CLMLC_API void clmlc_workspace_release(clmlc_workspace *workspace);
CLMLC_API const clmlc_device *clmlc_workspace_device(const clmlc_workspace *workspace);
CLMLC_API struct _cl_context *clmlc_workspace_context(const clmlc_workspace *workspace);
CLMLC_API struct _cl_command_queue *clmlc_workspace_queue(const clmlc_workspace *workspace);

/* A model is a validated file. It needs no device. */
typedef struct clmlc_model clmlc_model;

/* A dense array in the model's own axis order. */
typedef struct clmlc_tensor {
    const char *name;
    const char *dtype; /* NumPy's name, such as "float32". */
    const uint32_t *shape;
    size_t rank;
    size_t bytes;
    /* The data sets this output's shape, or a run may give only the first rows of this input.
     * `shape` and `bytes` are then the most that it takes. */
    bool varies;
} clmlc_tensor;

/* One of the model's functions, or one of its shapes. A plain model has one, "main". */
typedef struct clmlc_entry {
    const char *name;
    const clmlc_tensor *inputs;
    size_t input_count;
    const clmlc_tensor *outputs;
    size_t output_count;
} clmlc_entry;

/* Maps the file, which only this call, clmlc_module_load and clmlc_model_attachment read.
 * Overwriting it between calls does not affect modules, and a later load from this model fails if
 * the file then differs. To replace it at any moment, rename the new file over it. */
CLMLC_API clmlc_status clmlc_model_open(const char *path, clmlc_model **out);
/* The same for `length` bytes of an open file, from any `offset`, such as an uncompressed asset of
 * an APK. A length of UINT64_MAX is the rest of the file. You may close the descriptor at once. */
CLMLC_API clmlc_status clmlc_model_from_descriptor(int descriptor, uint64_t offset, uint64_t length,
                                                   clmlc_model **out);
/* Copies no weights: `data` must stay as it is until the last clmlc_module_load or
 * clmlc_model_attachment of this model has returned. You may free it then. */
CLMLC_API clmlc_status clmlc_model_from_memory(const void *data, size_t bytes, clmlc_model **out);
CLMLC_API void clmlc_model_release(clmlc_model *model);

/* Each gives NULL past the last one. The model owns the result. Inputs and outputs are those of the
 * first entry. */
CLMLC_API const clmlc_tensor *clmlc_model_input(const clmlc_model *model, size_t index);
CLMLC_API const clmlc_tensor *clmlc_model_output(const clmlc_model *model, size_t index);
CLMLC_API const clmlc_entry *clmlc_model_entry(const clmlc_model *model, size_t index);
CLMLC_API const clmlc_tensor *clmlc_model_state(const clmlc_model *model, size_t index);

/* Bytes that came with the model, such as a tokenizer. The first call for a name copies them, and
 * fails if they have changed in the file. The model owns the copy, which a zero byte follows. */
CLMLC_API clmlc_status clmlc_model_attachment(const clmlc_model *model, const char *name,
                                              const void **data, size_t *bytes);

/* The bytes of tensors that a module will hold on this workspace, or with NULL, the most on any.
 * What entries share counts once. It changes if a load finds that the driver refuses the arena. An
 * estimate where the model uses CLML, whose layouts are the driver's. */
CLMLC_API uint64_t clmlc_model_peak_memory(const clmlc_model *model,
                                           const clmlc_workspace *workspace);

/* Fails as a load would if the model exceeds the device's memory, images or work-groups. It
 * allocates and builds nothing, so the driver may still refuse a load. */
CLMLC_API clmlc_status clmlc_model_fits(const clmlc_model *model, const clmlc_workspace *workspace);

/* A module is a model on a device. Loading allocates, builds and binds; running only enqueues.
 * Loads on several threads take turns at building. It holds every entry, and acts as the first. */
typedef struct clmlc_module clmlc_module;

CLMLC_API clmlc_status clmlc_module_load(clmlc_workspace *workspace, const clmlc_model *model,
                                         clmlc_module **out);
CLMLC_API void clmlc_module_release(clmlc_module *module);
/* Gives an entry, which takes every call that a module takes. It has its own inputs, outputs, flush
 * interval and recording, and shares weights, working memory and state. It is valid until the
 * module is released; releasing the entry itself does nothing, even if it is the first. */
CLMLC_API clmlc_status clmlc_module_entry(clmlc_module *module, const char *name,
                                          clmlc_module **out);
/* The libraries in use, such as "CLML V4"; or NULL if the module runs on OpenCL kernels alone. */
CLMLC_API const char *clmlc_module_clml(const clmlc_module *module);
/* Why the module does not run as it was compiled, or NULL. Loading logs it too. */
CLMLC_API const char *clmlc_module_warning(const clmlc_module *module);

/* Waits for a run that was started, and copies `data`. It serves until it is set again. For an
 * input that varies, `bytes` is any whole number of its rows, from none to all. */
CLMLC_API clmlc_status clmlc_set_input(clmlc_module *module, size_t index, const void *data,
                                       size_t bytes);
/* Runs once and waits. With CLML_PROFILING=1, prints each step's device time. After
 * CLMLC_ERROR_RUN there are no outputs, and the module is ready for other inputs. */
CLMLC_API clmlc_status clmlc_run(clmlc_module *module);
/* Waits for a run that was started, and gives the `rank` extents of its result. */
CLMLC_API clmlc_status clmlc_get_output_shape(clmlc_module *module, size_t index, uint32_t *shape,
                                              size_t rank);
/* Waits likewise, and copies the result. For an output that varies, `bytes` is the size of this
 * result or the tensor's own; the rest is then filled with -1, which is NaN in a float. */
CLMLC_API clmlc_status clmlc_get_output(clmlc_module *module, size_t index, void *data,
                                        size_t bytes);

/* Your memory for the input or output of this index. `bytes` is as for the calls above. */
typedef struct clmlc_span {
    size_t index;
    void *data;
    size_t bytes;
} clmlc_span;

/* Sets these inputs, runs and gets these outputs. Where the device shares the host's memory, as a
 * phone's does, the driver reads and writes yours, and clmlc copies only an output that varies.
 * That needs the tensor's own `bytes`. A call that is refused for its spans changes nothing. After
 * any other failure your outputs hold no result, and the inputs have to be given again. */
CLMLC_API clmlc_status clmlc_run_with(clmlc_module *module, const clmlc_span *inputs,
                                      size_t input_count, const clmlc_span *outputs,
                                      size_t output_count);

/* Enqueues one run and returns. The next call on this entry that waits for it reports its failure.
 * Runs of all entries take place in the order of their calls, and 64 may be in flight. */
CLMLC_API clmlc_status clmlc_start(clmlc_module *module);
CLMLC_API clmlc_status clmlc_poll(clmlc_module *module, bool *done);
CLMLC_API clmlc_status clmlc_wait(clmlc_module *module);

/* State stays on the device from run to run, and starts at its initial value. `index` is that of
 * clmlc_model_state, on any entry. These calls first wait for the runs of all entries.
 *
 * If a run fails once it has begun, each state that its entry writes is lost. Getting that state,
 * or running an entry that has it, gives CLMLC_ERROR_STATE until it is set or reset. So does a run
 * that was already started, which loses what it writes in turn. A refused call loses nothing,
 * and nothing loses the seed of random ops. */
CLMLC_API clmlc_status clmlc_get_state(clmlc_module *module, size_t index, void *data,
                                       size_t bytes);
CLMLC_API clmlc_status clmlc_set_state(clmlc_module *module, size_t index, const void *data,
                                       size_t bytes);
/* Returns all of it to the initial values. */
CLMLC_API clmlc_status clmlc_reset_state(clmlc_module *module);

typedef struct clmlc_step_time {
    const char *name;
    const char *backend; /* "opencl", "clml" or another backend. */
    double milliseconds;
} clmlc_step_time;

/* Runs once, and gives the device time of each kernel and library call. The module owns the rows.
 * State advances, as in any run. */
CLMLC_API clmlc_status clmlc_profile(clmlc_module *module, const clmlc_step_time **rows,
                                     size_t *count);

/* Kernels use your buffer of the workspace's context, with no copy. NULL undoes that. An
 * output that varies cannot be bound. An input that varies has as many rows as the buffer holds; if
 * that is not all of them, each run copies them on the device. */
CLMLC_API clmlc_status clmlc_bind_input(clmlc_module *module, size_t index, struct _cl_mem *buffer);
CLMLC_API clmlc_status clmlc_bind_output(clmlc_module *module, size_t index,
                                         struct _cl_mem *buffer);

/* Makes an output of one module, or entry, an input of another on the same workspace. Their dtypes
 * and shapes must be equal, neither may be bound, and the output may not vary. Nothing is copied,
 * and the output stays on the device unless clmlc_get_output asks for it, so this waits once:
 *
 *     clmlc_start(from) || clmlc_run(to)
 *
 * A run of `to` reads what the last run of `from` before it left, even after `from` is released. If
 * that run failed, or there is none, this one fails with that cause, and loses state as usual.
 * Once `to` has reported a failure of `from`, `from` does not report it again.
 *
 * An output may feed several inputs. An input has the connection that was made last. Until they are
 * disconnected, connected modules serve one thread at a time together, and that includes releasing
 * them. Both calls wait for runs that were started, and change nothing if they report a failure. */
CLMLC_API clmlc_status clmlc_connect(clmlc_module *from, size_t output_index, clmlc_module *to,
                                     size_t input_index);
/* The input then has to be set or bound again. If it is not connected, this does nothing. */
CLMLC_API clmlc_status clmlc_disconnect(clmlc_module *module, size_t input_index);

/* Flushes the queue after every so many steps; 0 never. The default is 10 on an Adreno, else 0. */
CLMLC_API clmlc_status clmlc_set_flush_interval(clmlc_module *module, uint32_t steps);
/* Replays recorded launches where the driver can. `active`, if not NULL, says whether it does. */
CLMLC_API clmlc_status clmlc_set_recording(clmlc_module *module, bool wanted, bool *active);

/* The input `matrix` of a pipeline with warp=True: two rows of three, from the frame's pixels to the
 * result's, as OpenCV's warpAffine takes it. A point is x, then y, and the centres of pixels lie on
 * whole numbers. `height` and `width` are the result's. These calls need no device. */
typedef enum clmlc_resize {
    CLMLC_RESIZE_STRETCH = 0,
    CLMLC_RESIZE_LETTERBOX = 1,
    CLMLC_RESIZE_CROP = 2 /* Fills the result with the frame's centre. */
} clmlc_resize;

/* Turns the whole frame clockwise by Android's rotationDegrees, mirrors it, and resizes it. */
CLMLC_API clmlc_status clmlc_frame_matrix(uint32_t frame_height, uint32_t frame_width,
                                          uint32_t height, uint32_t width, int rotation,
                                          bool mirror, clmlc_resize resize, float matrix[6]);
/* `sides` are a width and a height in the frame; a negative width mirrors the crop. `angle` is
 * atan2(dy, dx) of the line in the frame that becomes level. */
CLMLC_API clmlc_status clmlc_crop_matrix(const float centre[2], const float sides[2], float angle,
                                         uint32_t height, uint32_t width, float matrix[6]);
/* Maps `count` points from the result back to the frame, in place. A third column is a depth, which
 * is scaled as a length along x is. Further ones stay as they are. */
CLMLC_API clmlc_status clmlc_to_frame(float *points, size_t count, size_t columns,
                                      const float matrix[6]);

/* A generator continues token ids with a language model. It counts as part of its module, which
 * serves one thread at a time; only clmlc_generator_cancel is for any thread. */
typedef struct clmlc_generator clmlc_generator;

typedef struct clmlc_language {
    size_t context;    /* The most tokens that the model can continue. */
    size_t vocabulary; /* Ids are below this. */
    const int32_t *stop_tokens;
    size_t stop_token_count;
} clmlc_language;

/* Zero is the default of every field but `size`. They apply in this order. */
typedef struct clmlc_sampling {
    size_t size;       /* sizeof(clmlc_sampling), so that later releases can add fields. */
    float temperature; /* 0 takes the likeliest token. */
    uint32_t top_k;    /* Keeps so many of the likeliest; 0 all. */
    float top_p;       /* Keeps the fewest that hold this share of the probability; 0 or 1 all. */
    uint32_t seed;     /* The same seed and tokens give the same answer. */
} clmlc_sampling;

/* `module` is loaded from `model`. It reads an attachment, as clmlc_model_attachment does. */
CLMLC_API clmlc_status clmlc_generator_create(const clmlc_model *model, clmlc_module *module,
                                              clmlc_generator **out);
CLMLC_API void clmlc_generator_release(clmlc_generator *generator);
/* The generator owns the result. */
CLMLC_API const clmlc_language *clmlc_generator_language(const clmlc_generator *generator);

/* Copies the whole conversation, and returns at once. With NULL for `sampling`, each token is the
 * likeliest. A refused call changes nothing. */
CLMLC_API clmlc_status clmlc_generator_prompt(clmlc_generator *generator, const int32_t *tokens,
                                              size_t count, const clmlc_sampling *sampling);
/* Adds a token to the conversation, and says whether it ends the answer. The device computes the
 * one after it meanwhile. The first call for a prompt feeds the model all that follows the tokens
 * that its cache already has. After a failed run, or other use of the module, that is all of them:
 * the generator restores the state by itself. */
CLMLC_API clmlc_status clmlc_generator_next(clmlc_generator *generator, int32_t *token,
                                            bool *is_stop);
/* Until the next prompt, clmlc_generator_next gives CLMLC_ERROR_CANCELLED. One that is under way
 * first ends its chunk of the prompt, or gives its token. The cache keeps what it has been fed. */
CLMLC_API void clmlc_generator_cancel(clmlc_generator *generator);

#ifdef __cplusplus
}
#endif
#endif
