/* A library that starts libcuda as it is loaded, which is before a preloaded library's turn. */
#include <dlfcn.h>

__attribute__((constructor)) static void start_cuda(void) {
    int (*init)(unsigned) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit");
    init(0);
}
