/* A stand-in Vulkan driver, which lists cards and makes logical devices that run nothing.
 *
 * STANDIN_VULKAN has a word BUS=UUID for each card, in hexadecimal. Before the cards comes a
 * software renderer, in a group of its own. The cards form groups of two. The driver reads no other
 * variable, so whatever hides a card lies above it. */
#define VK_NO_PROTOTYPES
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vk_icd.h>

#define EXPORT __attribute__((visibility("default")))

/* It serves for every handle, each of which begins with a word for the loader. */
typedef struct {
    uintptr_t for_the_loader;
    unsigned bus;
    uint8_t uuid[VK_UUID_SIZE];
} Card;

typedef struct {
    uintptr_t for_the_loader;
    unsigned count;
    Card cards[65];
} Instance;

static VkResult give(const void *items, uint32_t have, size_t size, uint32_t *count, void *out) {
    if (!out || *count > have) *count = have;
    if (out) memcpy(out, items, *count * size);
    return *count < have ? VK_INCOMPLETE : VK_SUCCESS;
}

static VkResult CreateInstance(const void *info, const void *allocator, Instance **handle) {
    Instance *instance = *handle = calloc(1, sizeof *instance);
    instance->for_the_loader = instance->cards[instance->count++].for_the_loader = ICD_LOADER_MAGIC;
    Card card = {ICD_LOADER_MAGIC};
    char digits[33];
    int length;
    const char *rest = getenv("STANDIN_VULKAN");
    for (; sscanf(rest, "%x=%32s%n", &card.bus, digits, &length) == 2; rest += length) {
        for (int i = 0; i < VK_UUID_SIZE; i++) sscanf(digits + 2 * i, "%2hhx", &card.uuid[i]);
        instance->cards[instance->count++] = card;
    }
    return VK_SUCCESS;
}

static void Destroy(void *handle, const void *allocator) { free(handle); }

static VkResult EnumerateInstanceVersion(uint32_t *version) {
    *version = VK_API_VERSION_1_3;
    return VK_SUCCESS;
}

static VkResult EnumerateInstanceExtensionProperties(const char *layer, uint32_t *count,
                                                     void *out) {
    VkExtensionProperties extension = {VK_KHR_DEVICE_GROUP_CREATION_EXTENSION_NAME, 1};
    return give(&extension, 1, sizeof extension, count, out);
}

static VkResult EnumerateDeviceExtensionProperties(Card *card, const char *layer, uint32_t *count,
                                                   void *out) {
    VkExtensionProperties extension = {VK_EXT_PCI_BUS_INFO_EXTENSION_NAME, 2};
    return give(&extension, card->bus != 0, sizeof extension, count, out);
}

static VkResult EnumeratePhysicalDevices(Instance *instance, uint32_t *count, void *out) {
    Card *cards[65];
    for (unsigned i = 0; i < instance->count; i++) cards[i] = &instance->cards[i];
    return give(cards, instance->count, sizeof *cards, count, out);
}

static VkResult EnumeratePhysicalDeviceGroups(Instance *instance, uint32_t *count, void *out) {
    VkPhysicalDeviceGroupProperties groups[33] = {0};
    for (unsigned i = 0; i < instance->count; i++) {
        VkPhysicalDeviceGroupProperties *group = &groups[(i + 1) / 2];
        group->sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_GROUP_PROPERTIES;
        group->physicalDevices[group->physicalDeviceCount++] = (void *)&instance->cards[i];
    }
    return give(groups, instance->count / 2 + 1, sizeof *groups, count, out);
}

/* A program for Vulkan 1.0 can ask only for the name, so that says which card it is. */
static void GetPhysicalDeviceProperties(Card *card, VkPhysicalDeviceProperties *out) {
    *out = (VkPhysicalDeviceProperties){.apiVersion = VK_API_VERSION_1_3};
    out->deviceType =
        card->bus ? VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU : VK_PHYSICAL_DEVICE_TYPE_CPU;
    sprintf(out->deviceName, card->bus ? "0000:%02x:00.0" : "software", card->bus);
}

static void GetPhysicalDeviceProperties2(Card *card, VkPhysicalDeviceProperties2 *out) {
    GetPhysicalDeviceProperties(card, &out->properties);
    for (VkBaseOutStructure *link = out->pNext; link; link = link->pNext) {
        if (link->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES)
            memcpy(((VkPhysicalDeviceIDProperties *)link)->deviceUUID, card->uuid, VK_UUID_SIZE);
        if (link->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT &&
            card->bus) {
            VkPhysicalDevicePCIBusInfoPropertiesEXT *pci = (void *)link;
            pci->pciDomain = pci->pciDevice = pci->pciFunction = 0;
            pci->pciBus = card->bus;
        }
    }
}

static VkResult CreateDevice(Card *card, const void *info, const void *allocator, Card **device) {
    *device = malloc(sizeof *card);
    **device = (Card){ICD_LOADER_MAGIC, card->bus};
    return VK_SUCCESS;
}

/* This tells a program which card its logical device is on. */
static void GetDeviceMemoryCommitment(Card *device, VkDeviceMemory memory, VkDeviceSize *bytes) {
    *bytes = device->bus;
}

static VkResult refuse(void) { return VK_ERROR_INITIALIZATION_FAILED; }

static void *find_function(void *handle, const char *name) {
#define HAS(function)            \
    {                            \
        "vk" #function, function \
    }
    static const struct {
        const char *name;
        void *function;
    } functions[] = {
        HAS(CreateInstance),
        HAS(EnumerateInstanceVersion),
        HAS(EnumerateInstanceExtensionProperties),
        HAS(EnumerateDeviceExtensionProperties),
        HAS(EnumeratePhysicalDevices),
        HAS(EnumeratePhysicalDeviceGroups),
        HAS(GetPhysicalDeviceProperties),
        HAS(GetPhysicalDeviceProperties2),
        HAS(CreateDevice),
        HAS(GetDeviceMemoryCommitment),
        {"vkEnumeratePhysicalDeviceGroupsKHR", EnumeratePhysicalDeviceGroups},
        {"vkGetDeviceProcAddr", find_function},
        {"vkDestroyInstance", Destroy},
        {"vkDestroyDevice", Destroy},
        /* The loader passes over a driver that lacks these. */
        {"vkGetPhysicalDeviceFeatures", refuse},
        {"vkGetPhysicalDeviceFormatProperties", refuse},
        {"vkGetPhysicalDeviceImageFormatProperties", refuse},
        {"vkGetPhysicalDeviceMemoryProperties", refuse},
        {"vkGetPhysicalDeviceQueueFamilyProperties", refuse},
        {"vkGetPhysicalDeviceSparseImageFormatProperties", refuse},
    };
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        if (!strcmp(name, functions[i].name)) return functions[i].function;
    return NULL;
}

EXPORT PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
    return find_function(instance, name);
}

EXPORT VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    if (*version > 5) *version = 5;
    return VK_SUCCESS;
}
