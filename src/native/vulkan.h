/* The little that the layer needs of Vulkan and of its loader, so that a build needs no SDK.
 * The tests' drivers and programs use Khronos's own headers, and so check these layouts. */
#pragma once
#include <stddef.h>

typedef int Result;
enum { SUCCESS = 0, INCOMPLETE = 5, OUT_OF_HOST_MEMORY = -1, INITIALIZATION_FAILED = -3 };
enum { VERSION_1_1 = 1 << 22 | 1 << 12 };
enum {
    LOADER_INSTANCE_CREATE_INFO = 47,
    PHYSICAL_DEVICE_PROPERTIES_2 = 1000059001,
    PHYSICAL_DEVICE_GROUP_PROPERTIES = 1000070000,
    PHYSICAL_DEVICE_ID_PROPERTIES = 1000071004,
    PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES = 1000212000,
};

/* An instance or a physical device. Those of one instance have one table of the loader's. */
typedef struct {
    void *table;
} *Handle;

typedef void (*Function)(void);
typedef Function (*FindFunction)(Handle instance, const char *name);

/* Most structures begin so, and `next` chains them. */
typedef struct Head {
    int type;
    void *next;
} Head;

typedef struct {
    Head head;
    const char *name;
    unsigned version;
    const char *engine;
    unsigned engine_version, api_version;
} ApplicationInfo;

typedef struct {
    Head head;
    unsigned flags;
    const ApplicationInfo *application;
    unsigned layer_count;
    const char *const *layers;
    unsigned extension_count;
    const char *const *extensions;
} InstanceCreateInfo;

typedef Result (*CreateInstance)(const InstanceCreateInfo *, const void *allocator, Handle *);

typedef struct LayerLink {
    struct LayerLink *next;
    FindFunction find_below;
} LayerLink;

enum { LAYER_LINK_INFO = 0 };
typedef struct {
    Head head;
    int purpose;
    LayerLink *link;
} LoaderInstanceCreateInfo;

typedef struct {
    Head head;
    unsigned interface_version;
    FindFunction find;
} Negotiation;

typedef struct {
    Head head;
    long unread[103];
} Properties;

typedef struct {
    Head head;
    unsigned char uuid[16];
    unsigned unread[8];
} IdProperties;

typedef struct {
    Head head;
    unsigned domain, bus, device, function;
} PciProperties;

typedef struct {
    Head head;
    unsigned count;
    Handle devices[32];
    unsigned has_subset_allocation;
} DeviceGroup;
