/* The few calls of libcuda that the plugin makes. As in the real one, a start is not inherited. */
#include <unistd.h>
#include "machine.h"

enum { NOT_INITIALIZED = 3 };
static pid_t started_by;

int cuInit(unsigned flags) {
    if (!started_by) started_by = getpid();
    return started_by == getpid() ? 0 : NOT_INITIALIZED;
}

int cuDeviceGetCount(int *count) {
    *count = number(SYSTEM, "count", 0);
    return started_by ? 0 : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int ordinal) {
    for (*device = 0; number(*device, "cuda_ordinal", *device) != ordinal; ++*device)
        if (*device > 64) return 101;
    return 0;
}

int cuDeviceGetUuid(unsigned char *bytes, int device) {
    char uuid[128], *digits = uuid + strlen("GPU-");
    text(device, "uuid", uuid, sizeof uuid);
    for (int at = 0; at < 16; at++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", bytes + at);
    }
    return 0;
}
