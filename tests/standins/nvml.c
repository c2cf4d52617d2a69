/* The part of NVML that the plugin calls. A handle is a device's number plus one. */
#include <time.h>
#include "machine.h"

enum { NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, LAST_DEVICE = 200 };
#define DEVICE (handle - 1)
#define NUMBER(function, type, key)              \
    int function(long handle, type *out) {       \
        long long value = number(DEVICE, key, -1); \
        *out = value;                            \
        return value < 0 ? NOT_SUPPORTED : FOUND; \
    }

int nvmlInitWithFlags(unsigned flags) { return number(SYSTEM, "init_error", 0); }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "Unknown Error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return !strcpy(out, "580.65"); }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = number(SYSTEM, "count", 0), 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    *handle = index + 1;
    return number(index, "handle_error", 0);
}

int nvmlDeviceGetHandleByUUID(const char *wanted, long *handle) {
    char uuid[128];
    for (*handle = 1; *handle <= LAST_DEVICE; ++*handle)
        if (text(*handle - 1, "uuid", uuid, sizeof uuid) == FOUND && !strcmp(uuid, wanted)) return 0;
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(long handle, char *out, unsigned size) { return text(DEVICE, "uuid", out, size); }
int nvmlDeviceGetName(long handle, char *out, unsigned size) { return text(DEVICE, "name", out, size); }
int nvmlDeviceGetPciInfo_v3(long handle, char *info) { return text(DEVICE, "bus", info + 36, 32); }

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    return *major = number(DEVICE, "major", 0), *minor = 0;
}

int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *total) {
    *total = number(DEVICE, "memory_mib", 0) << 20;
    return *total ? FOUND : NOT_SUPPORTED;
}

NUMBER(nvmlDeviceGetMigMode, unsigned, "mig_mode")
NUMBER(nvmlDeviceGetGpuInstanceId, unsigned, "instance")
int nvmlDeviceGetComputeInstanceId(long handle, unsigned *id) { return *id = 0; }
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { return *count = 7, 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned slot, long *instance) {
    char key[16];
    snprintf(key, sizeof key, "mig%u", slot);
    *instance = number(DEVICE, key, -1) + 1;
    return *instance ? FOUND : NOT_FOUND;
}

NUMBER(nvmlDeviceGetUtilizationRates, unsigned, "utilisation")
NUMBER(nvmlDeviceGetPowerUsage, unsigned, "power_mw")
/* Only the old names, as on a driver that is older than the binding. */
NUMBER(nvmlDeviceGetCurrentClocksThrottleReasons, unsigned long long, "reasons")
static NUMBER(temperature, unsigned, "temperature")
static NUMBER(clock_rate, unsigned, "clock_mhz")
int nvmlDeviceGetTemperature(long handle, int sensor, unsigned *out) { return temperature(handle, out); }
int nvmlDeviceGetClockInfo(long handle, int kind, unsigned *out) { return clock_rate(handle, out); }

int nvmlDeviceGetTotalEnergyConsumption(long handle, unsigned long long *millijoules) {
    struct timespec now;
    long long rate = number(DEVICE, "energy_mw", -1);
    clock_gettime(CLOCK_MONOTONIC, &now);
    *millijoules = rate * (now.tv_sec + now.tv_nsec / 1e9);
    return rate < 0 ? NOT_SUPPORTED : FOUND;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, unsigned *first_pid) {
    long long pid = number(DEVICE, "process", 0);
    *count = pid > 0;
    if (pid && !first_pid) return INSUFFICIENT_SIZE;
    if (pid) *first_pid = pid;
    return FOUND;
}
