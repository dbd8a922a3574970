/* A Vulkan layer that shows a program only its job's cards, in the job's order.
 *
 * It changes only the lists of physical devices. It has no part in a logical device, so the loader
 * leaves it out of every call that does any work. */
#include "libc.h"
#include "orders.h"
#include "vulkan.h"

/* The ranks of a device that is none of the job's cards. One without a PCI address, such as a
 * software renderer, is nobody else's card either. */
enum { WITHOUT_AN_ADDRESS = MOST_CARDS, HIDDEN };

typedef struct Instance {
    struct Instance *next;
    void *table;
    char *cards; /* The words of the record VULKAN. NULL if no orders are in force. */
    FindFunction find;
    void (*destroy)(Handle instance, const void *allocator);
    Result (*list_devices)(Handle instance, unsigned *count, Handle *devices);
    Result (*list_groups)(Handle instance, unsigned *count, DeviceGroup *groups);
    void (*describe)(Handle device, Properties *properties);
} Instance;

static Instance *instances;
static Mutex lock;

/* Whoever calls it holds the lock. */
static Instance **place_of(Handle handle) {
    Instance **place = &instances;
    while (*place && (*place)->table != handle->table) place = &(*place)->next;
    return place;
}

static Instance *instance_of(Handle handle) {
    pthread_mutex_lock(&lock);
    Instance *instance = *place_of(handle);
    pthread_mutex_unlock(&lock);
    return instance;
}

/* Which cards are the job's. */

static void add_hexadecimal(Room *room, unsigned number, int least_digits) {
    if (number > 15 || least_digits > 1) add_hexadecimal(room, number / 16, least_digits - 1);
    add(room, (Text){&"0123456789abcdef"[number % 16], 1});
}

static int rank_of(const Instance *instance, Handle device) {
    PciProperties pci = {.head = {PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES, NULL}};
    IdProperties ids = {.head = {PHYSICAL_DEVICE_ID_PROPERTIES, &pci}};
    instance->describe(device, &(Properties){.head = {PHYSICAL_DEVICE_PROPERTIES_2, &ids}});

    char bytes[80];
    Room room = {.at = bytes, .size = sizeof bytes};
    add_hexadecimal(&room, pci.domain, 4), add(&room, TEXT(":"));
    add_hexadecimal(&room, pci.bus, 2), add(&room, TEXT(":"));
    add_hexadecimal(&room, pci.device, 2), add(&room, TEXT("."));
    add_hexadecimal(&room, pci.function, 1);
    Text address = finish(&room);
    for (size_t i = 0; i < COUNT(ids.uuid); i++) add_hexadecimal(&room, ids.uuid[i], 2);
    Text uuid = finish(&room);

    int rank = 0;
    FOR_EACH_PART (card, text_of(instance->cards), ' ') {
        if (same(card, address) || same(card, uuid)) return rank;
        rank++;
    }
    return same(address, TEXT("0000:00:00.0")) ? WITHOUT_AN_ADDRESS : HIDDEN;
}

/* Write the places of the devices that are shown into `order`, in order. Gives their count. */
static unsigned rank_all(const Instance *instance, const Handle *devices, unsigned count,
                         unsigned *order) {
    int ranks[count + 1];
    unsigned shown = 0;
    for (unsigned i = 0; i < count; i++)
        ranks[i] = devices[i] ? rank_of(instance, devices[i]) : HIDDEN;
    for (int rank = 0; rank < HIDDEN; rank++)
        for (unsigned i = 0; i < count; i++)
            if (ranks[i] == rank) order[shown++] = i;
    return shown;
}

/* Leave only the devices that are shown, in order. Gives their count. */
static unsigned keep_shown(const Instance *instance, Handle *devices, unsigned count) {
    unsigned order[count + 1], shown = rank_all(instance, devices, count, order);
    Handle kept[count + 1];
    for (unsigned i = 0; i < shown; i++) kept[i] = devices[order[i]];
    for (unsigned i = 0; i < count; i++) devices[i] = i < shown ? kept[i] : NULL;
    return shown;
}

/* Vulkan's convention: a caller with no array gets the count, and any other gets what fits. */
static Result settle_count(unsigned *count, unsigned shown, bool has_array) {
    if (!has_array || *count > shown) *count = shown;
    return *count < shown ? INCOMPLETE : SUCCESS;
}

static Result list_devices(Handle handle, unsigned *count, Handle *devices) {
    const Instance *instance = instance_of(handle);
    unsigned total = 0;
    Result result = instance->list_devices(handle, &total, NULL);
    Handle all[total + 1];
    if (result >= 0) result = instance->list_devices(handle, &total, all);
    if (result < 0) return result;
    result = settle_count(count, keep_shown(instance, all, total), devices);
    for (unsigned i = 0; devices && i < *count; i++) devices[i] = all[i];
    return result;
}

/* A group keeps its members that are shown, and stands where the first of those would. */
static Result list_groups(Handle handle, unsigned *count, DeviceGroup *groups) {
    const Instance *instance = instance_of(handle);
    unsigned total = 0;
    Result result = instance->list_groups(handle, &total, NULL);
    DeviceGroup all[total + 1];
    for (unsigned i = 0; i < total; i++)
        all[i] = (DeviceGroup){.head = {PHYSICAL_DEVICE_GROUP_PROPERTIES, NULL}};
    if (result >= 0) result = instance->list_groups(handle, &total, all);
    if (result < 0) return result;

    Handle leaders[total + 1];
    unsigned order[total + 1];
    for (unsigned i = 0; i < total; i++) {
        all[i].count = keep_shown(instance, all[i].devices, all[i].count);
        all[i].has_subset_allocation &= all[i].count > 1;
        leaders[i] = all[i].devices[0];
    }
    result = settle_count(count, rank_all(instance, leaders, total, order), groups);
    for (unsigned i = 0; groups && i < *count; i++) {
        all[order[i]].head = groups[i].head;
        groups[i] = all[order[i]];
    }
    return result;
}

/* Instances. */

/* False if there is no memory for the cards. */
static bool take_up_orders(Instance *instance) {
    Text text = value_in(environ, GUARD);
    char space[space_for(text)];
    Orders orders;
    if (read_orders(&orders, text, environ, space) != IN_FORCE) return true;
    FOR_EACH_RECORD (record, &orders)
        if (record->role == VULKAN)
            return (instance->cards = strdup(JOINED(&orders.room, record->words).at));
    return true;
}

/* Take this layer's link off the loader's chain, and give what lies below. */
static FindFunction take_link(const InstanceCreateInfo *info) {
    for (LoaderInstanceCreateInfo *each = info->head.next; each; each = each->head.next) {
        if (each->head.type != LOADER_INSTANCE_CREATE_INFO || each->purpose != LAYER_LINK_INFO)
            continue;
        FindFunction find = each->link->find_below;
        each->link = each->link->next;
        return find;
    }
    return NULL;
}

static void forget(Instance *instance) {
    free(instance->cards);
    free(instance);
}

/* A program for Vulkan 1.0 cannot ask for addresses, so the layer asks for 1.1 in its place. */
static Result create_below(const Instance *instance, InstanceCreateInfo info, const void *allocator,
                           Handle *handle) {
    ApplicationInfo application = {.api_version = 0};
    if (info.application) application = *info.application;
    if (instance->cards && application.api_version < VERSION_1_1) {
        application.api_version = VERSION_1_1;
        info.application = &application;
    }
    return ((CreateInstance)instance->find(NULL, "vkCreateInstance"))(&info, allocator, handle);
}

static Result create_instance(const InstanceCreateInfo *info, const void *allocator,
                              Handle *handle) {
    FindFunction find = take_link(info);
    if (!find) return INITIALIZATION_FAILED;
    Instance *instance = calloc(1, sizeof *instance);
    if (!instance) return OUT_OF_HOST_MEMORY;
    instance->find = find;
    Result result = OUT_OF_HOST_MEMORY;
    if (take_up_orders(instance)) result = create_below(instance, *info, allocator, handle);
    if (result != SUCCESS) {
        forget(instance);
        return result;
    }

    /* Asked later, loader 1.3.239 would answer with the top of the chain, which is this layer. */
#define FIND(field, name) instance->field = (__typeof__(instance->field))find(*handle, name)
    FIND(destroy, "vkDestroyInstance");
    FIND(list_devices, "vkEnumeratePhysicalDevices");
    FIND(list_groups, "vkEnumeratePhysicalDeviceGroups");
    FIND(describe, "vkGetPhysicalDeviceProperties2");
    instance->table = (*handle)->table;
    pthread_mutex_lock(&lock);
    instance->next = instances, instances = instance;
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

static void destroy_instance(Handle handle, const void *allocator) {
    pthread_mutex_lock(&lock);
    Instance **place = place_of(handle), *instance = *place;
    *place = instance->next;
    pthread_mutex_unlock(&lock);
    instance->destroy(handle, allocator);
    forget(instance);
}

static Function find_function(Handle handle, const char *string) {
    Text name = text_of(string);
    if (same(name, TEXT("vkGetInstanceProcAddr"))) return (Function)find_function;
    if (same(name, TEXT("vkCreateInstance"))) return (Function)create_instance;
    const Instance *instance = handle ? instance_of(handle) : NULL;
    if (!instance) return NULL;
    if (same(name, TEXT("vkDestroyInstance"))) return (Function)destroy_instance;
    Function below = instance->find(handle, string);
    if (!below || !instance->cards) return below;
    if (same(name, TEXT("vkEnumeratePhysicalDevices"))) return (Function)list_devices;
    /* An extension has it under this name too, with KHR at its end. */
    if (starts_with(name, TEXT("vkEnumeratePhysicalDeviceGroups"))) return (Function)list_groups;
    return below;
}

EXPORT Result vkNegotiateLoaderLayerInterfaceVersion(Negotiation *negotiation) {
    negotiation->interface_version = 2;
    negotiation->find = find_function;
    return SUCCESS;
}
