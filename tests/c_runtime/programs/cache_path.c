/* Exits with 0 if the C runtime would use the folder `bin` of this cache: cache_path CACHE [USER] */
#include <stdlib.h>
#include <unistd.h>

#include "../../runtime/src/cache.h"

int main(int count, char **words) {
    char path[CLM_PATH_BYTES];
    if (count > 2 && setuid((uid_t)atoi(words[2]))) return 2;
    return !clm_cache_path(words[1], "bin", "entry", path);
}
