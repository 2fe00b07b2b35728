/* Models in a part of a file, and runs on the caller's memory.
 *
 *     spans ARCHIVE OFFSET TRANSFERS
 *
 * The model is the rest of ARCHIVE, which this cuts short. It takes `x` and `index`, and gives
 * `twice`, which is 2 * x, and `picked`, which is x[index]. So many TRANSFERS of a run need no copy.
 */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <unistd.h>

#include "../../../runtime/src/opencl.h"
#include "check.h"

#define REFUSED(call, words) GIVES(call, CLMLC_ERROR_ARGUMENT, words)
#define SPAN(index, array) {index, array, sizeof array}
#define RUN(module, inputs, outputs)                                                               \
    clmlc_run_with(module, inputs, COUNT(inputs), outputs, COUNT(outputs))

static float x[5] = {1, 2, 3, 4, 5}, twice[5], picked[1];
static int32_t place[1] = {3};

static clm_opencl driver;
static size_t direct_transfers;

static cl_int write_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocks, size_t offset,
                           size_t bytes, const void *data, cl_uint waits, const cl_event *list,
                           cl_event *event) {
    direct_transfers += !blocks && (data == x || data == place);
    return driver.EnqueueWriteBuffer(queue, buffer, blocks, offset, bytes, data, waits, list,
                                     event);
}

static cl_int read_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocks, size_t offset,
                          size_t bytes, void *data, cl_uint waits, const cl_event *list,
                          cl_event *event) {
    direct_transfers += !blocks && (data == twice || data == picked);
    return driver.EnqueueReadBuffer(queue, buffer, blocks, offset, bytes, data, waits, list, event);
}

static void run_on_own_memory(clmlc_module *module, size_t expected) {
    clmlc_span inputs[] = {SPAN(1, place), SPAN(0, x)};
    clmlc_span outputs[] = {SPAN(0, twice), SPAN(1, picked)};
    driver = cl;
    cl.EnqueueWriteBuffer = write_buffer;
    cl.EnqueueReadBuffer = read_buffer;
    REFUSED(clmlc_run_with(module, inputs, 1, outputs, 2), "'x' is missing");
    OK(RUN(module, inputs, outputs));
    CHECK(twice[0] == 2 && twice[4] == 10 && picked[0] == 4 && direct_transfers == expected);

    /* The inputs serve later runs, which no longer touch the caller's memory. */
    float later[5];
    x[4] = twice[4] = -1;
    OK(clmlc_get_output(module, 0, later, sizeof later));
    CHECK(later[4] == 10);
    OK(clmlc_run(module) || clmlc_get_output(module, 0, later, sizeof later));
    CHECK(later[4] == 10 && twice[4] == -1 && direct_transfers == expected);

    clmlc_span again[] = {SPAN(0, x), SPAN(0, x)}, beyond[] = {SPAN(2, x)};
    clmlc_span overlapping[] = {SPAN(0, twice), {1, twice + 4, 4}}, null[] = {{0, NULL, sizeof x}};
    REFUSED(RUN(module, again, outputs), "Input 0 is given twice");
    REFUSED(RUN(module, inputs, beyond), "no output 2");
    REFUSED(RUN(module, inputs, overlapping), "'twice' and 'picked' overlap");
    REFUSED(RUN(module, inputs, null), "NULL");
    REFUSED(clmlc_run_with(module, NULL, 1, NULL, 0), "NULL");
    CHECK(direct_transfers == expected);

    place[0] = 5;
    CHECK(RUN(module, inputs, outputs) == CLMLC_ERROR_RUN);
    place[0] = 4;
    clmlc_span in_place[] = {SPAN(0, x)};
    OK(RUN(module, inputs, in_place) || clmlc_get_output(module, 1, picked, sizeof picked));
    CHECK(x[0] == 2 && x[4] == -2 && picked[0] == -1);
}

int main(int count, char **words) {
    CHECK(count == 4);
    uint64_t offset = strtoull(words[2], NULL, 10);
    int archive = open(words[1], O_RDONLY), writer = open(words[1], O_WRONLY), ends[2];
    uint64_t length = (uint64_t)lseek(writer, 0, SEEK_END) - offset;
    clmlc_workspace *workspace;
    clmlc_model *model;
    clmlc_module *module, *late;
    CHECK(!pipe(ends));
    GIVES(clmlc_model_from_descriptor(ends[0], 0, 9, &model), CLMLC_ERROR_ARTIFACT, "regular file");
    GIVES(clmlc_model_from_descriptor(writer, offset, length, &model), CLMLC_ERROR_ARTIFACT,
          "open for reading");
    GIVES(clmlc_model_from_descriptor(archive, offset, 0, &model), CLMLC_ERROR_ARTIFACT, "not a");
    REFUSED(clmlc_model_from_descriptor(archive, offset, length + 1, &model), "file ends");
    REFUSED(clmlc_model_from_descriptor(archive, offset, UINT64_MAX - 1, &model), "file ends");
    OK(clmlc_model_from_descriptor(archive, offset, UINT64_MAX, &model));
    CHECK(lseek(archive, 0, SEEK_CUR) == 0 && !close(archive));

    OK(clmlc_workspace_create(NULL, &workspace) || clmlc_model_fits(model, workspace));
    OK(clmlc_module_load(workspace, model, &module));
    /* The file is then still longer than the model. */
    CHECK(offset > length && !ftruncate(writer, (off_t)offset));
    GIVES(clmlc_module_load(workspace, model, &late), CLMLC_ERROR_ARTIFACT, "has changed");
    run_on_own_memory(module, strtoul(words[3], NULL, 10));
    clmlc_module_release(module);
    clmlc_model_release(model);
    clmlc_workspace_release(workspace);
}
