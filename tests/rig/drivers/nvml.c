/* A stand-in for libnvidia-ml.so.1. Like the real one, it ignores CUDA_VISIBLE_DEVICES.
 *
 * If $STANDIN_NVML_LOG names a file, each call appends a line to it: the function's name (for an
 * ALIAS, its target's), then the index of the card, if the call is about one or its MIG device.
 * No exported function calls another, so the log has only the program's own calls. */
#include "nvidia_machine.h"
#include <signal.h>
#include <sys/stat.h>

enum {
    SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED,
    NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9, FUNCTION_NOT_FOUND = 13,
    GPU_IS_LOST = 15, RESET_REQUIRED, VERSION_MISMATCH = 18, ARGUMENT_VERSION_MISMATCH = 25,
};
enum { FIRST_RELEASE_WITH_MEMORY_2 = 510 };

typedef unsigned long long Bytes;
typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned version; Bytes total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; Bytes memory; unsigned gpu_instance, compute_instance; } ProcessInfo;
typedef struct { unsigned id, scope; Bytes time, latency; unsigned type, status; Bytes value; } Field;
typedef struct {
    char short_address[16];
    unsigned domain, bus, device, id, subsystem;
    char address[32];
} PciInfo;

static unsigned users;
static int device_file = -1; /* Open while NVML has users. Its name is all that matters. */
static bool was_shut_down;

static char *log_path;

__attribute__((constructor)) static void find_log(void) {
    const char *path = getenv("STANDIN_NVML_LOG");
    if (path) log_path = strdup(path);
}

static void record(const char *function, const Device *device) {
    FILE *file = log_path ? (fopen)(log_path, "a") : NULL; /* on_windows.h's macro only reads. */
    if (!file) return;
    if (device) fprintf(file, "%s %u\n", function, (device->card ? device->card : device)->index);
    else fprintf(file, "%s\n", function);
    fclose(file);
}

#define RECORD(device) record(__func__, device)
#define CHECK_STARTED \
    TAKE_TURN; \
    if (!users) return UNINITIALIZED
#define CHECK_DEVICE \
    CHECK_STARTED; \
    if (!device) return INVALID_ARGUMENT; \
    if (device->lost) return GPU_IS_LOST

/* Most exported functions begin with one of these. */
#define REQUIRE_STARTED RECORD(NULL); CHECK_STARTED
#define REQUIRE_DEVICE RECORD(device); CHECK_DEVICE

static int give_text(const char *text, char *out, unsigned room) {
    if (strlen(text) >= room) return INSUFFICIENT_SIZE;
    strcpy(out, text);
    return SUCCESS;
}

/* A test changes the machine by renaming a new file over the old one. */
static void follow_changes(void) {
    static uint64_t seen;
    struct stat file;
    if (stat(machine_file(), &file) != 0) return;
    uint64_t version = file.st_ino ? file.st_ino : file.st_size; /* Windows has no inodes. */
    if (version != seen && read_machine()) seen = version;
}

/* The library */

static int start(void) {
    TAKE_TURN;
    if (!users) {
        if (!read_machine()) return DRIVER_NOT_LOADED;
        if (machine.nvml_ms) usleep(1000 * machine.nvml_ms);
        if (machine.chatters) puts("a word from the driver");
        if (machine.cannot_start_twice && was_shut_down) raise(SIGSEGV);
    }
    if (machine.nvml_error) return machine.nvml_error;
    if (!users++) device_file = memfd_create("/dev/nvidiactl", MFD_CLOEXEC);
    return SUCCESS;
}

API int nvmlInitWithFlags(unsigned flags) { RECORD(NULL); return start(); }
API int nvmlInit_v2(void) { RECORD(NULL); return start(); }
ALIAS(nvmlInit, nvmlInit_v2);

API int nvmlShutdown(void) {
    REQUIRE_STARTED;
    if (--users) return SUCCESS;
    if (device_file >= 0) close(device_file);
    was_shut_down = true;
    return SUCCESS;
}

API const char *nvmlErrorString(int code) {
    RECORD(NULL);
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
    snprintf(out, room, machine.cannot_start_twice ? "%u.58.03" : "%u.159.04", machine.release);
    return SUCCESS;
}

API int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    RECORD(NULL);
    *version = 13000;
    return SUCCESS;
}

/* Finding a device */

API int nvmlDeviceGetCount_v2(unsigned *count) {
    REQUIRE_STARTED;
    follow_changes();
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
        if (device->lost) return GPU_IS_LOST; /* whichever card is asked for */
    }
    EACH_DEVICE(device) {
        if (!machine.is_orin && strcmp(device->uuid, uuid) == 0) { *out = device; return SUCCESS; }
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
    return give_text(device->uuid + (machine.is_orin ? strlen("GPU-") : 0), out, room);
}

API int nvmlDeviceGetIndex(Device *device, unsigned *index) {
    REQUIRE_DEVICE;
    *index = device->index;
    return SUCCESS;
}

static int give_pci_info(Device *device, PciInfo *info) {
    CHECK_DEVICE;
    if (machine.is_orin) return NOT_SUPPORTED;
    *info = (PciInfo){.bus = device->bus, .id = 0x233010de};
    snprintf(info->short_address, sizeof info->short_address, "0000:%02X:00.0", device->bus & 0xff);
    snprintf(info->address, sizeof info->address, "00000000:%02X:00.0", device->bus);
    return SUCCESS;
}

API int nvmlDeviceGetPciInfo_v3(Device *device, PciInfo *info) {
    RECORD(device);
    return give_pci_info(device, info);
}

API int nvmlDeviceGetCudaComputeCapability(Device *device, int *major, int *minor) {
    REQUIRE_DEVICE;
    *major = device->capability / 10;
    *minor = device->capability % 10;
    return device->card || !device->capability ? NOT_SUPPORTED : SUCCESS;
}

API int nvmlDeviceGetNumaNodeId(Device *device, unsigned *node) {
    REQUIRE_DEVICE;
    *node = 1;
    return device->is_numa_node ? SUCCESS : NOT_SUPPORTED;
}

/* Health. A card that needs a reset still gives its name and its memory. */

API int nvmlDeviceGetFieldValues(Device *device, int count, Field *fields) {
    enum { RECOVERY_ACTION = 230, FIRST_RELEASE_WITH_IT = 565 };
    REQUIRE_DEVICE;
    for (Field *field = fields; field < fields + count; field++) {
        bool is_known = field->id == RECOVERY_ACTION && machine.release >= FIRST_RELEASE_WITH_IT;
        field->status = is_known ? SUCCESS : NOT_SUPPORTED;
        field->type = 1; /* unsigned int */
        field->value = is_known ? device->recovery : 0;
    }
    return SUCCESS;
}

API int nvmlDeviceGetPerformanceState(Device *device, unsigned *state) {
    REQUIRE_DEVICE;
    *state = 0;
    return device->recovery == 1 ? RESET_REQUIRED : SUCCESS;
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

static int give_memory(Device *device, Memory *memory) {
    CHECK_DEVICE;
    if (device->unified) return NOT_SUPPORTED;
    Bytes used = used_bytes(device) + device->reserved * MIB;
    *memory = (Memory){device->total * MIB, device->total * MIB - used, used};
    return SUCCESS;
}

API int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
    RECORD(device);
    return give_memory(device, memory);
}

API int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory2 *out) {
    RECORD(device);
    if (machine.release < FIRST_RELEASE_WITH_MEMORY_2) return FUNCTION_NOT_FOUND;
    if (out->version != (sizeof *out | 2 << 24)) return ARGUMENT_VERSION_MISMATCH;
    Memory memory = {0};
    int status = give_memory(device, &memory);
    if (status) return status;
    Bytes reserved = device->reserved * MIB;
    *out = (Memory2){out->version, memory.total, reserved, memory.free, memory.used - reserved};
    return SUCCESS;
}

API int nvmlDeviceGetUtilizationRates(Device *device, unsigned rates[2]) {
    REQUIRE_DEVICE;
    if (device->card || device->in_mig_mode || device->recovery == 1) return NOT_SUPPORTED;
    rates[0] = holders_of(device->uuid).has_fading ? 97 : device->utilization;
    rates[1] = device->utilization / 2;
    return SUCCESS;
}

API int nvmlDeviceGetComputeMode(Device *device, unsigned *mode) {
    REQUIRE_DEVICE;
    *mode = device->mode;
    return SUCCESS;
}

/* Processes. Under MPS the compute list has only the server, and the jobs are its clients. */

static int give_processes(Holders holders, unsigned *count, ProcessInfo *out) {
    unsigned room = *count;
    *count = holders.count;
    if (room < *count) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < holders.count; i++)
        out[i] = (ProcessInfo){holders.at[i].pid, machine.hides_sizes ? -1 : holders.at[i].bytes, -1, -1};
    return SUCCESS;
}

static Holders only(unsigned pid, unsigned mebibytes) {
    Holders holders = {.count = 0};
    if (pid) add_holder(&holders, pid, mebibytes * MIB);
    return holders;
}

#define LIST(kind, holders) \
    API int nvmlDeviceGet##kind##RunningProcesses_v3(Device *device, unsigned *count, ProcessInfo *out) { \
        REQUIRE_DEVICE; \
        return give_processes(holders, count, out); \
    } \
    ALIAS(nvmlDeviceGet##kind##RunningProcesses_v2, nvmlDeviceGet##kind##RunningProcesses_v3); \
    ALIAS(nvmlDeviceGet##kind##RunningProcesses, nvmlDeviceGet##kind##RunningProcesses_v3)

LIST(Compute, device->mps_server ? only(device->mps_server, 30) : processes_on(device));
LIST(MPSCompute, device->mps_server ? processes_on(device) : only(0, 0));
LIST(Graphics, only(device->draws ? device->pid : 0, device->used));

API int nvmlSystemGetProcessName(unsigned pid, char *out, unsigned room) {
    REQUIRE_STARTED;
    if (machine.hides_names) return NOT_FOUND;
    EACH_DEVICE(device) {
        if (device->mps_server == pid) return give_text("/usr/bin/nvidia-cuda-mps-server", out, room);
    }
    return give_text("python", out, room);
}

/* NVLink. The last of a card's 36 links leads to card 0, the one before to card 1, and so on. */

enum { LAST_LINK = 35 };

API int nvmlDeviceGetNvLinkState(Device *device, unsigned link, unsigned *is_up) {
    REQUIRE_DEVICE;
    if (link > LAST_LINK) return INVALID_ARGUMENT;
    *is_up = (Bytes)device->links >> (LAST_LINK - link) & 1;
    return device->links ? SUCCESS : NOT_SUPPORTED;
}

API int nvmlDeviceGetNvLinkRemoteDeviceType(Device *device, unsigned link, unsigned *type) {
    REQUIRE_DEVICE;
    *type = 0; /* a GPU, not a switch */
    return SUCCESS;
}

API int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *device, unsigned link, PciInfo *info) {
    REQUIRE_DEVICE;
    return give_pci_info(machine.cards[LAST_LINK - link], info);
}

/* torch and monitoring tools also ask for these. */

API int nvmlDeviceGetHandleByPciBusId_v2(void) { RECORD(NULL); return NOT_SUPPORTED; }

#define UNSUPPORTED(name) \
    API int nvmlDeviceGet##name(Device *device) { RECORD(device); return NOT_SUPPORTED; }
UNSUPPORTED(ClockInfo)
UNSUPPORTED(DecoderUtilization)
UNSUPPORTED(DisplayActive)
UNSUPPORTED(DisplayMode)
UNSUPPORTED(DriverModel_v2)
UNSUPPORTED(EncoderUtilization)
UNSUPPORTED(EnforcedPowerLimit)
UNSUPPORTED(FanSpeed)
UNSUPPORTED(GpuFabricInfoV)
UNSUPPORTED(MaxClockInfo)
UNSUPPORTED(PcieThroughput)
UNSUPPORTED(PersistenceMode)
UNSUPPORTED(PowerManagementLimit)
UNSUPPORTED(PowerUsage)
UNSUPPORTED(Temperature)
UNSUPPORTED(TemperatureV)
UNSUPPORTED(TotalEccErrors)
