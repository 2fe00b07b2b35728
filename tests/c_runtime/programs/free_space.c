/* Preloaded, it says that every disk has FREE_MEGABYTES left. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/statvfs.h>

int statvfs64(const char *path, struct statvfs64 *disk) {
    (void)path;
    *disk = (struct statvfs64){.f_frsize = 1 << 20, .f_blocks = 1 << 20};
    disk->f_bavail = strtoul(getenv("FREE_MEGABYTES"), NULL, 10);
    return 0;
}
