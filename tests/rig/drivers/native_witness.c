/* witness.py as a C program, which first takes the steps that its arguments name:
 *
 *   setenv NAME VALUE, putenv NAME=VALUE, unsetenv NAME, clearenv
 *   empty         remove every variable but the first, until none is left
 *   threads NAME  write and read that mask, and start children, from several threads at once
 *   HOW WORD...   start the rest by that function, with only the variables that WITNESS_KEEPS lists
 *   quit          end without asking for a device
 *
 * It knows nothing about devsel. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(text) !strcmp(*word, text)
#define CALL(type, library, name) ((type (*)())dlsym(library, name))

static char found[4096];
static const char *backend;

static void note(const char *runtime, const char *device) {
    sprintf(found + strlen(found), "%s\"%s\"", backend ? ", " : "", device);
    backend = runtime;
}

static void ask_cuda(void) {
    /* As Julia opens it: its getenv is then the C library's, whatever is preloaded. */
    int binding = getenv("WITNESS_DEEPBIND") ? RTLD_DEEPBIND : 0, count = 0;
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | binding);
    if (!cuda || CALL(int, cuda, "cuInit")(0) || CALL(int, cuda, "cuDeviceGetCount")(&count))
        return;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        unsigned char uuid[16];
        char digits[9];
        CALL(int, cuda, "cuDeviceGetUuid_v2")(uuid, ordinal);
        sprintf(digits, "%02x%02x%02x%02x", uuid[0], uuid[1], uuid[2], uuid[3]);
        note("cuda", digits);
    }
}

static void ask_hip(const char *path) {
    void *hip = dlopen(path, RTLD_NOW);
    int count = 0;
    CALL(int, hip, "hipGetDeviceCount")(&count);
    for (int ordinal = 0; ordinal < count; ordinal++) {
        char address[32];
        CALL(int, hip, "hipDeviceGetPCIBusId")(address, (int)sizeof address, ordinal);
        note("rocm", address);
    }
}

/* Through the C interface that dpctl has for SYCL. */
static void ask_sycl(const char *path) {
    enum { LEVEL_ZERO = 1 << 17, ANY_TYPE = (1 << 6) - 1 };
    void *sycl = dlopen(path, RTLD_NOW);
    void *devices = CALL(void *, sycl, "DPCTLDeviceMgr_GetDevices")(LEVEL_ZERO | ANY_TYPE);
    for (size_t i = 0; i < CALL(size_t, sycl, "DPCTLDeviceVector_Size")(devices); i++) {
        void *device = CALL(void *, sycl, "DPCTLDeviceVector_GetAt")(devices, i);
        note("xpu", CALL(char *, sycl, "DPCTLDevice_GetName")(device));
    }
}

static int status_of(pid_t child) {
    int status;
    return waitpid(child, &status, 0) != child || status;
}

/* Each value that is read is printed, if it is not the last one that this thread has read. */
static void *write_and_read(void *name) {
    char last[64] = "";
    for (int turn = 0; turn < 400; turn++) {
        if (turn % 3)
            setenv(name, (char[]){'0' + turn % 8, 0}, 1);
        else
            unsetenv(name);
        const char *value = getenv(name) ?: "unset";
        if (strcmp(value, last)) puts(strcpy(last, value));
        if (turn % 50) continue;
        pid_t child = fork(); /* Another thread may be in the middle of a write. */
        if (!child) alarm(60), _exit(!getenv(name));
        if (status_of(child)) exit(1);
        char *words[] = {"/usr/bin/printenv", name, NULL}, *nothing[] = {NULL};
        if (posix_spawn(&child, words[0], NULL, NULL, words, nothing) || status_of(child)) exit(1);
    }
    return NULL;
}

static void run_threads(char *name) {
    pthread_t threads[4];
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 32 << 10);
    setlinebuf(stdout);
    for (int i = 0; i < 4; i++) pthread_create(&threads[i], &small, write_and_read, name);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
}

static int start(char **word) {
    char *kept[64] = {NULL}, **words = word + 1, line[4096];
    int count = 0;
    for (char *rest = strdup(getenv("WITNESS_KEEPS") ?: ""), *entry; (entry = strsep(&rest, " "));)
        kept[count++] = entry;
    environ = kept;
    pid_t child;
    if (IS("execve")) execve(*words, words, kept);
    if (IS("execv")) execv(*words, words);
    if (IS("execvp")) execvp(*words, words);
    if (IS("execvpe")) execvpe(*words, words, kept);
    if (IS("execl")) execl(*words, *words, NULL);
    if (IS("execlp")) execlp(*words, *words, NULL);
    if (IS("execle")) execle(*words, *words, NULL, kept);
    if (IS("fexecve")) fexecve(open(*words, O_RDONLY), words, kept);
    if (IS("posix_spawn"))
        return posix_spawn(&child, *words, NULL, NULL, words, kept) || status_of(child);
    if (IS("posix_spawnp"))
        return posix_spawnp(&child, *words, NULL, NULL, words, kept) || status_of(child);
    if (IS("system")) return system(*words) != 0;
    if (IS("popen")) return fputs(fgets(line, sizeof line, popen(*words, "r")), stdout) < 0;
    if (IS("vfork") && (child = vfork())) return status_of(child);
    if (IS("vfork")) execve(*words, words, kept);
    _exit(127);
}

int main(int count, char **word) {
    const char *hip = getenv("WITNESS_HIP"), *sycl = getenv("WITNESS_SYCL");
    while (*++word) {
        if (IS("setenv"))
            setenv(word[1], word[2], 1), word += 2;
        else if (IS("putenv"))
            putenv(*++word);
        else if (IS("unsetenv"))
            unsetenv(*++word);
        else if (IS("clearenv"))
            clearenv();
        else if (IS("empty"))
            while (environ[1]) unsetenv(strndup(environ[1], strcspn(environ[1], "=")));
        else if (IS("threads"))
            run_threads(*++word);
        else if (IS("quit"))
            return 0;
        else
            return start(word);
    }
    if (hip)
        ask_hip(hip);
    else if (sycl)
        ask_sycl(sycl);
    else
        ask_cuda();
    if (backend)
        printf("{\"%s\": [%s]}\n", backend, found);
    else
        puts("{}");
}
