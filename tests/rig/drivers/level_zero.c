/* A stand-in for Intel's GPU driver, under the real Level Zero loader and SYCL runtime. It lists
 * devices, hands out memory and runs nothing. ONEAPI_DEVICE_SELECTOR is judged by Intel's own code
 * above it; the ZE_* variables belong to the driver, and so are modelled here.
 *
 *   STANDIN_INTEL_CARDS, _TILES  how many discrete cards, and tiles on each
 *   STANDIN_INTEL_IGPU           1 adds an integrated GPU
 *   STANDIN_INTEL_BUSY           a bit for each card that is 80% busy
 *   STANDIN_INTEL_HELD           a bit for each card that has a process on it
 *   STANDIN_INTEL_NOT_ROOT       1 calls all memory free, and hides other users' processes
 *   STANDIN_INTEL_LEGACY         1 leaves the integrated GPU to a second driver, built with -DLEGACY
 *   STANDIN_INTEL_NODES          1 leaves out each card whose node in /dev/dri is missing
 *   STANDIN_INTEL_FAULT          1 hangs at the start, and 2 crashes
 *
 * Card n has n + 1 GiB in use, so that the load tells cards apart. */
#define _GNU_SOURCE
#include "allocations.h"
#include <ctype.h>
#include <level_zero/ze_ddi.h>
#include <level_zero/zes_ddi.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define GIB (1ULL << 30)
#define OK ZE_RESULT_SUCCESS

enum { MOST_CARDS = 96, MOST_TILES = 4, WHOLE = -1 };

typedef struct Device {
    void *reserved_for_the_loader[4];
    int card, tile;
    bool integrated, is_subdevice;
    uint32_t subdevice_count;
    struct Device *subdevices[MOST_TILES];
} Device;

static Device cards[MOST_CARDS], tiles[MOST_CARDS][MOST_TILES], *roots[MOST_CARDS * MOST_TILES];
static uint32_t card_count, root_count;
static void *driver[8];

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
static uint32_t bus_of(const Device *device) { return device->integrated ? 0 : 0x18 + 2 * device->card; }

static uint64_t memory_of(const Device *device) {
    if (device->integrated) return 8 * GIB;
    return 64 * GIB * (device->subdevice_count ? device->subdevice_count : 1);
}

/* Which devices there are */

static bool mask_admits(int index, int tile) {
    const char *mask = getenv("ZE_AFFINITY_MASK");
    if (!mask || !*mask || strcmp(mask, "default") == 0) return true;
    for (const char *entry = mask;; entry++) {
        char *end;
        bool names_it = strtol(entry, &end, 10) == index && end != entry;
        if (names_it && (*end != '.' || (tile != WHOLE && atoi(end + 1) == tile))) return true;
        if (!(entry = strchr(entry, ','))) return false;
    }
}

static void add_composite(int position, int tile_count) {
    Device *card = &cards[position];
    for (int tile = 0; tile < tile_count; tile++)
        if (mask_admits(position, tile)) card->subdevices[card->subdevice_count++] = &tiles[position][tile];
    if (card->subdevice_count == 1) { /* A lone tile stands in for its card. */
        card->subdevices[0]->is_subdevice = false;
        roots[root_count++] = card->subdevices[0];
    } else if (card->subdevice_count) {
        roots[root_count++] = card;
    }
}

static bool is_reachable(int id) {
    char node[32];
    snprintf(node, sizeof node, "/dev/dri/renderD%d", 191 - id); /* as sysfs.py numbers them */
    return !setting("STANDIN_INTEL_NODES") || access(node, R_OK | W_OK) == 0;
}

static void build_machine(void) {
    if (card_count) return;
    if (setting("STANDIN_INTEL_FAULT") == 1) pause();
    if (setting("STANDIN_INTEL_FAULT") == 2) raise(SIGSEGV);
    const char *hierarchy = getenv("ZE_FLAT_DEVICE_HIERARCHY");
    bool flat = hierarchy && (strcmp(hierarchy, "FLAT") == 0 || strcmp(hierarchy, "COMBINED") == 0);
    int discrete = setting("STANDIN_INTEL_CARDS"), flat_index = 0;
    bool igpu_first = setting("STANDIN_INTEL_IGPU") && setting("ZE_ENABLE_PCI_ID_DEVICE_ORDER");
#ifdef LEGACY
    int first = discrete;
    int installed = 1;
#else
    int first = igpu_first && !setting("STANDIN_INTEL_LEGACY") ? discrete : 0;
    int installed = discrete + setting("STANDIN_INTEL_IGPU") - setting("STANDIN_INTEL_LEGACY");
#endif
    for (int slot = 0; slot < installed; slot++) {
        int id = (first + slot) % (discrete + setting("STANDIN_INTEL_IGPU"));
        if (!is_reachable(id)) continue;
        int position = card_count++;
        int tile_count = id == discrete ? 1 : setting("STANDIN_INTEL_TILES");
        cards[position] = (Device){.card = id, .tile = WHOLE, .integrated = id == discrete};
        for (int tile = 0; tile < tile_count; tile++)
            tiles[position][tile] = (Device){.card = id, .tile = tile, .is_subdevice = !flat};
        if (tile_count == 1) {
            if (flat ? mask_admits(flat_index++, WHOLE) : mask_admits(position, 0))
                roots[root_count++] = &cards[position];
        } else if (flat) {
            for (int tile = 0; tile < tile_count; tile++)
                if (mask_admits(flat_index++, WHOLE)) roots[root_count++] = &tiles[position][tile];
        } else {
            add_composite(position, tile_count);
        }
    }
}

/* A list takes two calls: one for the count, and one to fill that many. This is how many to fill. */
static uint32_t to_fill(uint32_t *count, const void *out, uint32_t total) {
    bool is_counting = !out || !*count;
    if (is_counting || *count > total) *count = total;
    return is_counting ? 0 : *count;
}

static ze_result_t list(uint32_t *count, void **out, void *handles, uint32_t total) {
    uint32_t wanted = to_fill(count, out, total);
    if (wanted) memcpy(out, handles, wanted * sizeof *out);
    return OK;
}

/* The driver */

static ze_result_t start(ze_init_flags_t flags) {
    build_machine();
    return root_count ? OK : ZE_RESULT_ERROR_UNINITIALIZED;
}

static ze_result_t get_drivers(uint32_t *count, void **out) {
    return list(count, out, (void *[]){driver}, root_count > 0);
}

static ze_result_t start_drivers(uint32_t *count, void **out, void *description) {
    return start(0) ?: get_drivers(count, out);
}

static ze_result_t get_api_version(void *handle, ze_api_version_t *version) {
    *version = ZE_MAKE_VERSION(1, 3);
    return OK;
}

static ze_result_t get_driver_properties(void *handle, ze_driver_properties_t *properties) {
    memset(&properties->uuid, 0xfa, sizeof properties->uuid);
    properties->driverVersion = 1 << 24 | 3 << 16 | 30000;
    return OK;
}

static ze_result_t get_nothing(void *handle, uint32_t *count, void *out) { *count = 0; return OK; }
static ze_result_t get_no_root(void *handle, void **root) { *root = NULL; return OK; }
static ze_result_t reach_no_peer(void *handle, void *peer, ze_bool_t *can) { *can = 0; return OK; }
static ze_result_t leave_as_is(void) { return OK; }

static ze_result_t get_no_extension(void *handle, const char *name, void **function) {
    *function = NULL;
    return ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

/* Devices */

static ze_result_t get_devices(void *handle, uint32_t *count, void **out) {
    return list(count, out, roots, root_count);
}

static ze_result_t get_subdevices(Device *device, uint32_t *count, void **out) {
    return list(count, out, device->subdevices, device->subdevice_count);
}

static ze_result_t get_properties(Device *device, ze_device_properties_t *properties) {
    *properties = (ze_device_properties_t){
        .stype = properties->stype, .pNext = properties->pNext,
        .type = ZE_DEVICE_TYPE_GPU, .vendorId = 0x8086, .deviceId = device->integrated ? 0x7d55 : 0x0bd5,
        .flags = (device->is_subdevice ? ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE : 0)
               | (device->integrated ? ZE_DEVICE_PROPERTY_FLAG_INTEGRATED : 0),
        .subdeviceId = device->is_subdevice ? device->tile : 0,
        .uuid = {{0x86, 0x80, [8] = bus_of(device), [15] = device->tile + 1}},
        .maxMemAllocSize = memory_of(device), .numThreadsPerEU = 8, .physicalEUSimdWidth = 16,
        .numEUsPerSubslice = 8, .numSubslicesPerSlice = 16, .numSlices = 4,
        .timerResolution = 80, .timestampValidBits = 36, .kernelTimestampValidBits = 32,
    };
    if (device->integrated) strcpy(properties->name, "igpu");
    else if (device->tile == WHOLE) sprintf(properties->name, "card%d", device->card);
    else sprintf(properties->name, "card%d.%d", device->card, device->tile);

    enum { IP_VERSION = 0x1000f, PONTE_VECCHIO = 0x030f0007, METEOR_LAKE_H = 0x0311c004 };
    struct Extension { int type; struct Extension *next; uint32_t value; } *extension;
    for (extension = properties->pNext; extension; extension = extension->next)
        if (extension->type == IP_VERSION) extension->value = device->integrated ? METEOR_LAKE_H : PONTE_VECCHIO;
    return OK;
}

static ze_result_t get_address(Device *device, ze_pci_ext_properties_t *properties) {
    properties->address = (ze_pci_address_ext_t){0, bus_of(device), device->integrated ? 2 : 0, 0};
    return OK;
}

static ze_result_t get_memory(Device *device, uint32_t *count, ze_device_memory_properties_t *out) {
    if (to_fill(count, out, 1)) out->totalSize = memory_of(device);
    return OK;
}

static ze_result_t get_queues(void *handle, uint32_t *count, ze_command_queue_group_properties_t *out) {
    if (to_fill(count, out, 1)) {
        out->flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE | ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
        out->numQueues = 1;
    }
    return OK;
}

/* Just enough for SYCL to make the context that dpctl wants for each device. */

static ze_result_t new_context(void *handle, const void *description, void **context) {
    *context = calloc(8, sizeof(void *));
    return OK;
}

static ze_result_t new_command_list(void *context, void *device, const void *description, void **out) {
    return new_context(context, description, out);
}

static ze_result_t allocate(void *context, const void *description, size_t size, size_t align, void **out) {
    return posix_memalign(out, 1 << 16, size) ? ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY : OK;
}

static ze_result_t describe_allocation(void *context, void *start, ze_memory_allocation_properties_t *out) {
    out->type = ZE_MEMORY_TYPE_HOST;
    out->pageSize = 4096;
    return OK;
}

/* Device memory is an address with nothing behind it, and counts against the whole card. */

static const char *account_of(const Device *device) {
    static __thread char name[16];
    snprintf(name, sizeof name, "card%d", device->card);
    return name;
}

static ze_result_t get_access(Device *device, ze_device_memory_access_properties_t *properties) {
    properties->deviceAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW;
    return OK;
}

static ze_result_t allocate_on(
    void *context, const void *description, size_t size, size_t align, Device *device, void **out
) {
    *out = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    bool is_noted = *out != MAP_FAILED && note_allocation(account_of(device), size, (uintptr_t)*out);
    return is_noted ? OK : ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
}

static ze_result_t release(void *context, void *start) {
    note_release((uintptr_t)start);
    return OK;
}

#include "sysman.h"

/* The tables that the loader asks for. A slot that is newer than the 1.4 headers goes by number,
 * and exists only if the loader asks for a version that has it. */

#define TABLE(name, type) ZE_DLLEXPORT ze_result_t name(ze_api_version_t version, type *table)
#define SET(field, function) table->field = (void *)function
#define SET_SINCE(minor, slot, function) \
    if (version >= ZE_MAKE_VERSION(1, minor)) ((void **)table)[slot] = (void *)function

TABLE(zeGetGlobalProcAddrTable, ze_global_dditable_t) {
    SET(pfnInit, start);
    SET_SINCE(10, 1, start_drivers);
    return OK;
}

TABLE(zeGetDriverProcAddrTable, ze_driver_dditable_t) {
    SET(pfnGet, get_drivers);
    SET(pfnGetApiVersion, get_api_version);
    SET(pfnGetProperties, get_driver_properties);
    SET(pfnGetExtensionProperties, get_nothing);
    SET(pfnGetExtensionFunctionAddress, get_no_extension);
    return OK;
}

TABLE(zeGetDeviceProcAddrTable, ze_device_dditable_t) {
    SET(pfnGet, get_devices);
    SET(pfnGetSubDevices, get_subdevices);
    SET(pfnGetProperties, get_properties);
    SET(pfnPciGetPropertiesExt, get_address);
    SET(pfnGetMemoryProperties, get_memory);
    SET(pfnGetCommandQueueGroupProperties, get_queues);
    SET(pfnGetCacheProperties, get_nothing);
    SET(pfnGetComputeProperties, leave_as_is);
    SET(pfnGetModuleProperties, leave_as_is);
    SET(pfnGetMemoryAccessProperties, get_access);
    SET(pfnGetImageProperties, leave_as_is);
    SET(pfnGetP2PProperties, leave_as_is);
    SET(pfnCanAccessPeer, reach_no_peer);
    SET_SINCE(7, 18, get_no_root);
    return OK;
}

TABLE(zeGetContextProcAddrTable, ze_context_dditable_t) {
    SET(pfnCreate, new_context);
    SET(pfnMakeMemoryResident, leave_as_is);
    SET(pfnDestroy, leave_as_is);
    return OK;
}

TABLE(zeGetCommandListProcAddrTable, ze_command_list_dditable_t) {
    SET(pfnCreateImmediate, new_command_list);
    SET(pfnDestroy, leave_as_is);
    return OK;
}

TABLE(zeGetMemProcAddrTable, ze_mem_dditable_t) {
    SET(pfnAllocHost, allocate);
    SET(pfnGetAllocProperties, describe_allocation);
    SET(pfnAllocDevice, allocate_on);
    SET(pfnFree, release);
    return OK;
}

TABLE(zesGetGlobalProcAddrTable, void) {
    SET_SINCE(5, 0, start_sysman);
    return OK;
}

TABLE(zesGetDriverProcAddrTable, zes_driver_dditable_t) {
    SET_SINCE(5, 2, get_drivers);
    return OK;
}

TABLE(zesGetDeviceProcAddrTable, zes_device_dditable_t) {
    SET(pfnGetProperties, get_card_properties);
    SET(pfnPciGetProperties, get_card_address);
    SET(pfnEnumMemoryModules, get_itself);
    SET(pfnEnumEngineGroups, get_engines);
    SET(pfnProcessesGetState, get_processes);
    SET_SINCE(5, 29, get_cards);
    return OK;
}

TABLE(zesGetMemoryProcAddrTable, zes_memory_dditable_t) {
    SET(pfnGetProperties, leave_as_is);
    SET(pfnGetState, get_memory_state);
    return OK;
}

TABLE(zesGetEngineProcAddrTable, zes_engine_dditable_t) {
    SET(pfnGetProperties, get_engine_properties);
    SET(pfnGetActivity, get_activity);
    return OK;
}
