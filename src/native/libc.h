/* All that the libraries take from the C library.
 *
 * They are built without its headers and are not linked against it, so that no symbol gets a
 * version. One file then serves any glibc from 2.17, such as the one that a program brings along.
 * Add nothing that is newer, or that glibc once had only in libpthread. */
#pragma once
#include <stddef.h>

/* Linux's values, on x86-64 and on aarch64. */
enum { R_OK = 4, O_RDONLY = 0, O_NONBLOCK = 04000, O_CLOEXEC = 02000000, HOST_NAME_MAX = 64 };
enum { F_DUPFD = 0, F_GETFD = 1, F_OFD_GETLK = 36, F_OFD_SETLK = 37 };
enum { F_RDLCK, F_WRLCK, F_UNLCK };
enum { X86_64 = 62, AARCH64 = 183 };
#ifdef __aarch64__
#define ELF_MACHINE AARCH64
#else
#define ELF_MACHINE X86_64
#endif
#define RTLD_NEXT ((void *)-1)

#define EXPORT __attribute__((visibility("default")))
/* For a function with a large frame, so that its caller's other paths need no such stack. */
#define APART __attribute__((noinline))
/* The function that this library's function of the same name stands in front of. */
#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))
/* For what threads share without a lock. */
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

/* It has room for any pthread_mutex_t, and all zeros is an unlocked one. */
typedef struct {
    long opaque[8];
} Mutex;

struct flock {
    short type, whence;
    long start, length;
    int pid;
};

extern char **environ;
extern char *program_invocation_short_name;

/* musl lacks the weak ones, which are then NULL. The first is what pthread_atfork calls. */
__attribute__((weak)) int __register_atfork(void (*before)(void), void (*in_parent)(void),
                                            void (*in_child)(void), void *library);
int access(const char *path, int mode);
void *calloc(size_t count, size_t size);
int close(int descriptor);
void *dlsym(void *library, const char *name);
__attribute__((weak)) void *dlvsym(void *library, const char *name, const char *version);
int fcntl(int descriptor, int command, ...);
void free(void *memory);
int gethostname(char *name, size_t size);
int open(const char *path, int flags, ...);
int pthread_mutex_lock(Mutex *mutex);
int pthread_mutex_unlock(Mutex *mutex);
long read(int descriptor, void *bytes, size_t size);
char *strdup(const char *string);
long write(int descriptor, const void *bytes, size_t size);
