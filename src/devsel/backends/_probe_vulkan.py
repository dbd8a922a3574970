"""Asking Vulkan's loader which cards it shows. It runs in a child process, for `doctor`."""

import ctypes
from ctypes import Structure, addressof, byref, c_ubyte, c_uint32, c_void_p

_HEAD = (("type", c_uint32), ("next", c_void_p))
_VERSION_1_1 = 1 << 22 | 1 << 12


class _Application(Structure):
    _fields_ = (*_HEAD, ("names", c_void_p * 3), ("engine", c_uint32), ("api", c_uint32))


class _NewInstance(Structure):
    _fields_ = (*_HEAD, ("flags", c_uint32), ("application", c_void_p), ("rest", c_void_p * 4))


class _Properties(Structure):
    _fields_ = (*_HEAD, ("unread", c_void_p * 103))


class _Ids(Structure):
    _fields_ = (*_HEAD, ("uuid", c_ubyte * 16), ("unread", c_uint32 * 8))


class _Pci(Structure):
    _fields_ = (*_HEAD, ("address", c_uint32 * 4))


def cards() -> list[tuple[str, str]]:
    """The PCI address and the UUID of each device that has an address. Without a loader, none."""
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    application, instance, count = _Application(0, api=_VERSION_1_1), c_void_p(), c_uint32()
    new_instance = _NewInstance(1, application=addressof(application))
    if loader.vkCreateInstance(byref(new_instance), None, byref(instance)):
        return []
    loader.vkEnumeratePhysicalDevices(instance, byref(count), None)
    devices = (c_void_p * count.value)()
    loader.vkEnumeratePhysicalDevices(instance, byref(count), devices)
    found = []
    for device in devices[: count.value]:
        pci = _Pci(1000212000)
        ids = _Ids(1000071004, addressof(pci))
        properties = _Properties(1000059001, addressof(ids))
        loader.vkGetPhysicalDeviceProperties2(c_void_p(device), byref(properties))
        if any(pci.address):
            found.append(("{:04x}:{:02x}:{:02x}.{:x}".format(*pci.address), bytes(ids.uuid).hex()))
    return found
