/* A stand-in for libnvidia-ml.so.1. Like the real one, it ignores CUDA_VISIBLE_DEVICES. */
#include "nvidia_machine.h"
#include <sys/stat.h>

enum {
    SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED,
    NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15, VERSION_MISMATCH = 18,
};

typedef unsigned long long Bytes;
typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned version; Bytes total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; Bytes memory; unsigned gpu_instance, compute_instance; } ProcessInfo;
typedef struct {
    char short_address[16];
    unsigned domain, bus, device, id, subsystem;
    char address[32];
} PciInfo;

static unsigned users;

#define REQUIRE_STARTED \
    TAKE_TURN; \
    if (!users) return UNINITIALIZED
#define REQUIRE_DEVICE \
    REQUIRE_STARTED; \
    if (!device) return INVALID_ARGUMENT; \
    if (device->lost) return GPU_IS_LOST

static int give_text(const char *text, char *out, unsigned room) {
    if (strlen(text) >= room) return INSUFFICIENT_SIZE;
    strcpy(out, text);
    return SUCCESS;
}

/* A test changes the machine by renaming a new file over the old one. */
static void follow_changes(void) {
    static ino_t seen;
    struct stat file;
    if (stat(getenv("STANDIN_NVIDIA"), &file) == 0 && file.st_ino != seen && read_machine())
        seen = file.st_ino;
}

/* The library */

API int nvmlInitWithFlags(unsigned flags) {
    TAKE_TURN;
    if (!users) {
        if (!read_machine()) return DRIVER_NOT_LOADED;
        if (machine.nvml_ms) usleep(1000 * machine.nvml_ms);
    }
    if (machine.nvml_error) return machine.nvml_error;
    users++;
    return SUCCESS;
}
API int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
ALIAS(nvmlInit, nvmlInit_v2);
API int nvmlShutdown(void) { REQUIRE_STARTED; users--; return SUCCESS; }

API const char *nvmlErrorString(int code) {
    switch (code) {
    case NOT_SUPPORTED: return "Not Supported";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case GPU_IS_LOST: return "GPU is lost";
    case VERSION_MISMATCH: return "Driver/library version mismatch";
    default: return "Unknown Error";
    }
}

API int nvmlSystemGetDriverVersion(char *out, unsigned room) {
    REQUIRE_STARTED;
    snprintf(out, room, "%u.159.04", machine.release);
    return SUCCESS;
}

API int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = 13000;
    return SUCCESS;
}

/* Finding a device */

API int nvmlDeviceGetCount_v2(unsigned *count) {
    REQUIRE_STARTED;
    *count = machine.card_count;
    return SUCCESS;
}

API int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    Device *device = index < machine.card_count ? machine.cards[index] : NULL;
    REQUIRE_DEVICE;
    *out = device;
    return SUCCESS;
}

API int nvmlDeviceGetHandleByUUID(const char *uuid, Device **out) {
    REQUIRE_STARTED;
    follow_changes();
    EACH_DEVICE(device) {
        if (strcmp(device->uuid, uuid) == 0) { *out = device; return SUCCESS; }
    }
    return NOT_FOUND;
}

/* Identity */

API int nvmlDeviceGetName(Device *device, char *out, unsigned room) {
    REQUIRE_DEVICE;
    return give_text(device->name, out, room);
}

API int nvmlDeviceGetUUID(Device *device, char *out, unsigned room) {
    REQUIRE_DEVICE;
    return give_text(device->uuid, out, room);
}

API int nvmlDeviceGetIndex(Device *device, unsigned *index) {
    REQUIRE_DEVICE;
    *index = device->index;
    return SUCCESS;
}

API int nvmlDeviceGetPciInfo_v3(Device *device, PciInfo *info) {
    REQUIRE_DEVICE;
    *info = (PciInfo){.bus = device->bus, .id = 0x233010de};
    snprintf(info->short_address, sizeof info->short_address, "0000:%02X:00.0", device->bus & 0xff);
    snprintf(info->address, sizeof info->address, "00000000:%02X:00.0", device->bus);
    return SUCCESS;
}

/* MIG */

API int nvmlDeviceGetMigMode(Device *device, unsigned *now, unsigned *pending) {
    REQUIRE_DEVICE;
    *now = *pending = device->in_mig_mode;
    return SUCCESS;
}

API int nvmlDeviceIsMigDeviceHandle(Device *device, unsigned *answer) {
    REQUIRE_DEVICE;
    *answer = device->card != NULL;
    return SUCCESS;
}

API int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) {
    REQUIRE_DEVICE;
    *count = device->in_mig_mode ? 7 : 0;
    return SUCCESS;
}

API int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned slot, Device **out) {
    REQUIRE_DEVICE;
    EACH_DEVICE(other) {
        if (other->card == device && slot-- == 0) { *out = other; return SUCCESS; }
    }
    return NOT_FOUND;
}

API int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *id) {
    REQUIRE_DEVICE;
    *id = device->instance;
    return device->card ? SUCCESS : NOT_SUPPORTED;
}

/* Load */

API int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
    REQUIRE_DEVICE;
    if (device->unified) return NOT_SUPPORTED;
    Bytes used = used_bytes(device);
    *memory = (Memory){device->total * MIB, device->total * MIB - used, used};
    return SUCCESS;
}

API int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory2 *out) {
    Memory memory = {0};
    int status = nvmlDeviceGetMemoryInfo(device, &memory);
    *out = (Memory2){out->version, memory.total, 0, memory.free, memory.used};
    return status;
}

API int nvmlDeviceGetUtilizationRates(Device *device, unsigned rates[2]) {
    REQUIRE_DEVICE;
    if (device->card || device->in_mig_mode) return NOT_SUPPORTED;
    rates[0] = device->utilization;
    rates[1] = device->utilization / 2;
    return SUCCESS;
}

API int nvmlDeviceGetComputeMode(Device *device, unsigned *mode) {
    REQUIRE_DEVICE;
    *mode = device->mode;
    return SUCCESS;
}

API int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, ProcessInfo *out) {
    REQUIRE_DEVICE;
    unsigned room = *count;
    Holders holders = processes_on(device);
    *count = holders.count;
    if (room < *count) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < holders.count; i++)
        out[i] = (ProcessInfo){holders.at[i].pid, holders.at[i].bytes, -1, -1};
    return SUCCESS;
}
ALIAS(nvmlDeviceGetComputeRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses_v3);
ALIAS(nvmlDeviceGetComputeRunningProcesses, nvmlDeviceGetComputeRunningProcesses_v3);

API int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *device, unsigned *count, ProcessInfo *out) {
    REQUIRE_DEVICE;
    *count = 0;
    return SUCCESS;
}
ALIAS(nvmlDeviceGetGraphicsRunningProcesses_v2, nvmlDeviceGetGraphicsRunningProcesses_v3);
ALIAS(nvmlDeviceGetGraphicsRunningProcesses, nvmlDeviceGetGraphicsRunningProcesses_v3);

/* NVLink. Link n leads to card n, if it is up. */

API int nvmlDeviceGetNvLinkState(Device *device, unsigned link, unsigned *is_up) {
    REQUIRE_DEVICE;
    *is_up = device->links >> link & 1;
    return device->links ? SUCCESS : NOT_SUPPORTED;
}

API int nvmlDeviceGetNvLinkRemoteDeviceType(Device *device, unsigned link, unsigned *type) {
    REQUIRE_DEVICE;
    *type = 0; /* a GPU, not a switch */
    return SUCCESS;
}

API int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *device, unsigned link, PciInfo *info) {
    REQUIRE_DEVICE;
    return nvmlDeviceGetPciInfo_v3(machine.cards[link], info);
}

/* torch and monitoring tools also ask for these. */

#define UNSUPPORTED(name) API int nvmlDeviceGet##name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(CudaComputeCapability)
UNSUPPORTED(EnforcedPowerLimit)
UNSUPPORTED(FanSpeed)
UNSUPPORTED(GpuFabricInfoV)
UNSUPPORTED(HandleByPciBusId_v2)
UNSUPPORTED(PowerManagementLimit)
UNSUPPORTED(PowerUsage)
UNSUPPORTED(Temperature)
UNSUPPORTED(TemperatureV)
