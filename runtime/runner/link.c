/* Messages over stdin and stdout, for clmlc/runtime/remote/channel.py.
 *
 * A message is a u64 size and that many bytes. Before a reply comes '='. Until then, a sign of life
 * goes out a few times a second: '+' if the work has got further since the last, or else '.'.
 * While programs are built, '%' and two u32 say how many are done, and of how many.
 *
 * On Windows, `adb shell` ends its input at 0x1A, and converts line ends both ways. So on a link
 * that is text, those bytes and ESCAPE itself travel as ESCAPE and the byte with bit 6 flipped.
 */
#define _GNU_SOURCE
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runner.h"

#ifndef POLLRDHUP
#define POLLRDHUP POLLHUP
#endif

enum { ESCAPE = 0x1B, FLIP = 0x40, PAUSE_MS = 250, EXIT_MS = 10000 };

static FILE *replies;
static bool is_text;
/* Keeps signs of life out of a reply. */
static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_busy, has_got_further;

static bool read_bytes(unsigned char *data, size_t size) {
    if (!is_text) return fread(data, 1, size, stdin) == size;
    for (size_t i = 0; i < size; i++) {
        int first = getc_unlocked(stdin), last = first == ESCAPE ? getc_unlocked(stdin) : first;
        if (last == EOF) return false;
        data[i] = (unsigned char)(first == ESCAPE ? last ^ FLIP : last);
    }
    return true;
}

static void write_bytes(const unsigned char *data, size_t size) {
    if (!is_text && size) fwrite(data, 1, size, replies);
    for (size_t i = 0; is_text && i < size; i++) {
        bool is_unsafe = data[i] == '\n' || data[i] == '\r' || data[i] == 0x1A || data[i] == ESCAPE;
        if (is_unsafe) putc_unlocked(ESCAPE, replies);
        putc_unlocked(is_unsafe ? data[i] ^ FLIP : data[i], replies);
    }
}

static void write_number(uint64_t value, int bytes) {
    for (int i = 0; i < bytes; i++) write_bytes(&(unsigned char){(value >> 8 * i) & 255}, 1);
}

static void *watch(void *unused) {
    struct pollfd requests = {.fd = STDIN_FILENO, .events = POLLRDHUP};
    while (poll(&requests, 1, PAUSE_MS) <= 0) {
        pthread_mutex_lock(&writing);
        if (is_busy) {
            fputc(atomic_exchange(&has_got_further, false) ? '+' : '.', replies);
            fflush(replies);
        }
        pthread_mutex_unlock(&writing);
    }
    /* The client has gone. A driver that hangs, in a kernel or as it shuts down, must not stay. */
    for (int waited = 0; waited < EXIT_MS && !is_busy; waited += PAUSE_MS) poll(NULL, 0, PAUSE_MS);
    _exit(EXIT_FAILURE);
    return unused;
}

bool link_open(bool as_text) {
    /* Drivers print to stdout, so the link moves to a descriptor of its own. */
    is_text = as_text;
    replies = fdopen(dup(STDOUT_FILENO), "wb");
    if (!replies || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) return false;
    pthread_t watchdog;
    if (pthread_create(&watchdog, NULL, watch, NULL)) return false;
    pthread_detach(watchdog);
    /* A login script may have printed something first. */
    fputs("\nclmlc-runner is ready\n", replies);
    return !fflush(replies);
}

bool link_receive(clm_bytes *request) {
    unsigned char head[8];
    *request = (clm_bytes){0};
    if (!read_bytes(head, sizeof head)) return feof(stdin);
    size_t size = (size_t)clm_u64(&(clm_reader){{head, sizeof head}, NULL});
    unsigned char *body = malloc(MAX(size, 1));
    if (!body || !read_bytes(body, size)) {
        free(body);
        return false;
    }
    *request = (clm_bytes){body, size};
    is_busy = true;
    return true;
}

void link_note_work(void) { has_got_further = true; }

void link_note_build(void *unused, size_t built, size_t total) {
    (void)unused;
    pthread_mutex_lock(&writing);
    fputc('%', replies);
    write_number(built, 4);
    write_number(total, 4);
    fflush(replies);
    pthread_mutex_unlock(&writing);
}

bool link_reply(clmlc_status status, clm_bytes head, clm_bytes tail) {
    pthread_mutex_lock(&writing);
    is_busy = false;
    pthread_mutex_unlock(&writing);
    fputc('=', replies);
    write_number(4 + (uint64_t)head.size + tail.size, 8);
    write_number(status, 4);
    write_bytes(head.data, head.size);
    write_bytes(tail.data, tail.size);
    return !fflush(replies) && !ferror(replies);
}
