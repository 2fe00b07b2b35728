/* For test_generator.py. With MODEL alone, prints why it has no generator. With STOP and POISON, a
 * token that makes a run fail, prints conversations: the sampling, the prompt's length, the tokens.
 * The model has a context of 300 in chunks of 128, and 101 tokens. */
#include <math.h>
#include <pthread.h>

#include "../../../runtime/src/opencl.h"
#include "check.h"

enum { CONTEXT = 300, CHUNK = 128, VOCABULARY = 101, DRIVER_ERROR = -5 };

static clmlc_module *module;
static clmlc_generator *generator;
static int32_t tokens[CONTEXT + 2], stop, poison;
static size_t count, prompted;
static clmlc_sampling sampling = {.size = sizeof sampling};

/* The driver's calls pass through these. */
static __typeof__(cl) driver;
static struct calls {
    int chunks, waits, events, cancelling_chunk;
    bool fails_a_wait;
} calls;

static void *cancel(void *unused) {
    clmlc_generator_cancel(generator);
    return unused;
}

static void cancel_on_another_thread(void) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, cancel, NULL) && !pthread_join(thread, NULL));
}

static cl_int write_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocks, size_t offset,
                           size_t bytes, const void *data, cl_uint waits, const cl_event *list,
                           cl_event *event) {
    calls.waits += blocks;
    if (bytes == CHUNK * sizeof *tokens && ++calls.chunks == calls.cancelling_chunk)
        cancel_on_another_thread();
    return driver.EnqueueWriteBuffer(queue, buffer, blocks, offset, bytes, data, waits, list,
                                     event);
}

static cl_int read_buffer(cl_command_queue queue, cl_mem buffer, cl_uint blocks, size_t offset,
                          size_t bytes, void *data, cl_uint waits, const cl_event *list,
                          cl_event *event) {
    calls.waits += blocks;
    calls.events += event != NULL;
    return driver.EnqueueReadBuffer(queue, buffer, blocks, offset, bytes, data, waits, list, event);
}

static cl_int finish(cl_command_queue queue) {
    calls.waits++;
    return driver.Finish(queue);
}

static cl_int wait_for(cl_uint length, const cl_event *events) {
    cl_int code = driver.WaitForEvents(length, events);
    calls.waits++;
    return calls.fails_a_wait ? DRIVER_ERROR : code;
}

static void make_up(size_t first, size_t end, int step) {
    for (count = first; count < end; count++) tokens[count] = (count * count + step * count) % 97;
}

static void prompt(void) {
    OK(clmlc_generator_prompt(generator, tokens, prompted = count, &sampling));
    calls = (struct calls){0};
}

static clmlc_status next(void) {
    bool is_stop;
    clmlc_status status = clmlc_generator_next(generator, &tokens[count], &is_stop);
    CHECK(status || is_stop == (tokens[count++] == stop));
    return status;
}

static void answer(size_t length) {
    while (length--) OK(next());
    printf("%.9g %u %.9g %u %zu", sampling.temperature, sampling.top_k, sampling.top_p,
           sampling.seed, prompted);
    for (size_t i = 0; i < count; i++) printf(" %d", tokens[i]);
    puts("");
}

static void chat(void) {
    make_up(0, 1, 0), prompt(), answer(12);
    CHECK(!calls.chunks);
    /* Each step starts before the one ahead of it is waited for, and that is the only wait. */
    calls = (struct calls){0};
    answer(10);
    CHECK(calls.waits == 10 && calls.events == 10);
    make_up(count, count + CHUNK + 1, 1), prompt(), answer(5);
    CHECK(calls.chunks == 1);
    make_up(count, count + 4, 2), prompt(), answer(5);
    CHECK(!calls.chunks);
    /* The same again, an earlier turn, and an edit of one. */
    count = prompted, prompt(), answer(5);
    count = 140, prompt(), answer(5);
    CHECK(!calls.chunks);
    make_up(100, 190, 3), prompt(), answer(5);
    CHECK(calls.chunks == 1);
}

static void sample(void) {
    sampling = (clmlc_sampling){sizeof sampling, 0.9f, 20, 0.9f, 4000000000u};
    make_up(0, 20, 4), prompt(), answer(10);
    count = 25, prompt(), answer(5);
    sampling = (clmlc_sampling){sizeof sampling, .temperature = 2, .top_k = 10};
    count = 20, prompt(), answer(10);
    sampling = (clmlc_sampling){.size = sizeof sampling};
}

static void fill_the_context(void) {
    make_up(0, CONTEXT - 3, 5), prompt(), answer(4);
    GIVES(next(), CLMLC_ERROR_CONTEXT, "301 tokens, and the model takes 300");
    GIVES(clmlc_generator_prompt(generator, tokens, count, NULL), CLMLC_ERROR_CONTEXT, "is full");
    count = CONTEXT, prompt(), answer(1);
    CHECK(!calls.chunks);
}

static void be_cancelled(void) {
    make_up(0, 290, 6), prompt();
    calls.cancelling_chunk = 1;
    GIVES(next(), CLMLC_ERROR_CANCELLED, "cancelled");
    GIVES(next(), CLMLC_ERROR_CANCELLED, "cancelled");
    CHECK(calls.chunks == 1);
    prompt(), answer(2);
    CHECK(calls.chunks == 2);
    cancel_on_another_thread();
    GIVES(next(), CLMLC_ERROR_CANCELLED, "cancelled");
    prompt(), answer(2);
    CHECK(!calls.chunks);
}

static void recover(const clmlc_model *model) {
    /* In a chunk, in a step that is only fed, and in one that gives a token. */
    for (size_t place = 3; place; place--) {
        make_up(0, 20, 7), prompt(), answer(1);
        make_up(count, place == 3 ? 60 : 25, 8);
        tokens[count - place] = poison;
        prompt();
        GIVES(next(), CLMLC_ERROR_RUN, "restores its state");
        GIVES(next(), CLMLC_ERROR_RUN, "restores its state");
        count = 15, prompt(), answer(8);
    }
    calls.fails_a_wait = true;
    GIVES(next(), CLMLC_ERROR_DEVICE, "run the model");
    calls.fails_a_wait = false;
    answer(3);
    OK(clmlc_reset_state(module));
    answer(3);
    clmlc_generator *other;
    int32_t token;
    bool is_stop;
    OK(clmlc_generator_create(model, module, &other));
    OK(clmlc_generator_prompt(other, tokens + 3, 12, NULL));
    OK(clmlc_generator_next(other, &token, &is_stop));
    clmlc_generator_release(other);
    answer(3);
}

#define REFUSED(call, words) GIVES(call, CLMLC_ERROR_ARGUMENT, words)

static void refuse(void) {
    REFUSED(clmlc_generator_prompt(generator, tokens, 0, NULL), "at least one");
    REFUSED(clmlc_generator_prompt(generator, NULL, 1, NULL), "NULL");
    REFUSED(clmlc_generator_prompt(NULL, tokens, 1, NULL), "NULL");
    REFUSED(clmlc_generator_prompt(generator, (int32_t[]){1, VOCABULARY}, 2, NULL), "1 of the");
    REFUSED(clmlc_generator_prompt(generator, (int32_t[]){-1}, 1, NULL), "are 0 to 100");
    const size_t size = sizeof sampling;
    clmlc_sampling wrong[] = {
        {0}, {size, -1}, {size, NAN}, {size, INFINITY}, {size, 1, 0, 1.5f}, {size, 1, 0, NAN}};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++)
        REFUSED(clmlc_generator_prompt(generator, tokens, 1, &wrong[i]),
                !i ? "`size`" : i < 4 ? "temperature" : "top_p");
    REFUSED(clmlc_generator_next(generator, tokens, NULL), "NULL");
    CHECK(!clmlc_generator_language(NULL));
    clmlc_generator_cancel(NULL);
    clmlc_generator_release(NULL);
}

int main(int length, char **words) {
    clmlc_workspace *workspace;
    clmlc_model *model, *twin;
    OK(clmlc_workspace_create(NULL, &workspace));
    OK(clmlc_model_open(words[1], &model));
    OK(clmlc_module_load(workspace, model, &module));
    clmlc_workspace_release(workspace);
    if (length == 2) {
        clmlc_status status = clmlc_generator_create(model, module, &generator);
        printf("%d %s\n", status, clmlc_last_error());
        return generator != NULL;
    }
    OK(clmlc_model_open(words[1], &twin));
    REFUSED(clmlc_generator_create(twin, module, &generator), "not loaded from this model");
    clmlc_model_release(twin);
    OK(clmlc_generator_create(model, module, &generator));
    stop = atoi(words[2]), poison = atoi(words[3]);
    const clmlc_language *language = clmlc_generator_language(generator);
    CHECK(language->context == CONTEXT && language->vocabulary == VOCABULARY);
    CHECK(language->stop_token_count == 2 && language->stop_tokens[1] == stop);
    REFUSED(next(), "no prompt");

    OK(clmlc_set_recording(module, true, NULL));
    driver = cl;
    cl.EnqueueWriteBuffer = write_buffer, cl.EnqueueReadBuffer = read_buffer;
    cl.Finish = finish, cl.WaitForEvents = wait_for;
    chat();
    sample();
    fill_the_context();
    be_cancelled();
    recover(model);
    refuse();
    clmlc_module_release(module);
    clmlc_model_release(model);
    answer(3);
    clmlc_generator_release(generator);
    return 0;
}
