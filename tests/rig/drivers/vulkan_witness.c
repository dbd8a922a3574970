/* Ask the real Vulkan loader for this process's devices in each way, and print the names as JSON.
 * It has several instances at once. It knows nothing about devsel. */
#include <assert.h>
#include <stdio.h>
#include <vulkan/vulkan.h>

enum { MOST = 64 };

static VkInstance new_instance(uint32_t version, const char *extension) {
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = version};
    VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO};
    info.pApplicationInfo = version ? &application : NULL;
    info.enabledExtensionCount = extension != NULL, info.ppEnabledExtensionNames = &extension;
    VkInstance instance;
    assert(vkCreateInstance(&info, NULL, &instance) == VK_SUCCESS);
    return instance;
}

static void print_names(const VkPhysicalDevice *devices, uint32_t count) {
    printf("[");
    for (uint32_t i = 0; i < count; i++) {
        VkPhysicalDeviceProperties properties;
        vkGetPhysicalDeviceProperties(devices[i], &properties);
        printf("%s\"%s\"", i ? ", " : "", properties.deviceName);
    }
    printf("]");
}

static void print_devices(const char *key, VkInstance instance) {
    VkPhysicalDevice devices[MOST];
    uint32_t count, one = 1;
    assert(vkEnumeratePhysicalDevices(instance, &count, NULL) == VK_SUCCESS);
    assert(vkEnumeratePhysicalDevices(instance, &one, devices) ==
           (count > 1 ? VK_INCOMPLETE : VK_SUCCESS));
    assert(vkEnumeratePhysicalDevices(instance, &count, devices) == VK_SUCCESS);
    printf("\"%s\": ", key), print_names(devices, count), printf(", ");
}

static void print_groups(const char *key, VkInstance instance, const char *function) {
    PFN_vkEnumeratePhysicalDeviceGroups list = (void *)vkGetInstanceProcAddr(instance, function);
    VkPhysicalDeviceGroupProperties groups[MOST];
    uint32_t count;
    assert(list(instance, &count, NULL) == VK_SUCCESS);
    for (uint32_t i = 0; i < count; i++)
        groups[i] =
            (VkPhysicalDeviceGroupProperties){VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_GROUP_PROPERTIES};
    assert(list(instance, &count, groups) == VK_SUCCESS);
    printf("\"%s\": [", key);
    for (uint32_t i = 0; i < count; i++)
        printf(i ? ", " : ""),
            print_names(groups[i].physicalDevices, groups[i].physicalDeviceCount);
    printf("], ");
}

/* Make one of the first device. The stand-in driver gives its bus as a size. */
static void print_logical_device(VkInstance instance) {
    VkPhysicalDevice first;
    assert(vkEnumeratePhysicalDevices(instance, &(uint32_t){1}, &first) >= VK_SUCCESS);
    VkDevice device;
    VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO};
    assert(vkCreateDevice(first, &info, NULL, &device) == VK_SUCCESS);
    VkDeviceSize bus;
    vkGetDeviceMemoryCommitment(device, VK_NULL_HANDLE, &bus);
    printf(bus ? "\"logical\": \"0000:%02x:00.0\"" : "\"logical\": \"software\"", (unsigned)bus);
    vkDestroyDevice(device, NULL);
}

int main(void) {
    VkInstance ended = new_instance(VK_API_VERSION_1_1, NULL);
    VkInstance recent = new_instance(VK_API_VERSION_1_3, NULL), plain = new_instance(0, NULL);
    VkInstance old = new_instance(VK_API_VERSION_1_0, VK_KHR_DEVICE_GROUP_CREATION_EXTENSION_NAME);
    vkDestroyInstance(ended, NULL);
    printf("{");
    print_devices("1.3", recent);
    print_devices("1.0", old);
    print_devices("no version", plain);
    print_groups("groups", recent, "vkEnumeratePhysicalDeviceGroups");
    print_groups("groups in 1.0", old, "vkEnumeratePhysicalDeviceGroupsKHR");
    print_logical_device(plain);
    puts("}");
    vkDestroyInstance(recent, NULL), vkDestroyInstance(old, NULL), vkDestroyInstance(plain, NULL);
}
