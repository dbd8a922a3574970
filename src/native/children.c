/* The preloaded library, as it stands in front of each way to start a program. */
#include "children.h"

#include <stdarg.h>

#include "guard.h"
#include "libc.h"
#include "notes.h"

typedef char *const *Words;

EXPORT int execve(const char *path, Words words, Environment variables);
EXPORT int execvpe(const char *file, Words words, Environment variables);
EXPORT int fexecve(int descriptor, Words words, Environment variables);
EXPORT int posix_spawn(int *pid, const char *path, const void *actions, const void *attributes,
                       Words words, Environment variables);
EXPORT int posix_spawnp(int *pid, const char *file, const void *actions, const void *attributes,
                        Words words, Environment variables);

static struct {
    __typeof__(&execve) execve, execvpe;
    __typeof__(&fexecve) fexecve;
    __typeof__(&posix_spawn) posix_spawn, posix_spawnp;
} next;

/* An old glibc's dlsym would find the first version, which gives a file without `#!` to a shell. */
static __typeof__(&posix_spawn) next_spawn(const char *name) {
    bool has_two_versions = ELF_MACHINE == X86_64 && dlvsym;
    return has_two_versions ? dlvsym(RTLD_NEXT, name, "GLIBC_2.15") : dlsym(RTLD_NEXT, name);
}

/* dlsym is not safe after vfork. Only an earlier constructor can start a program before this. */
__attribute__((constructor)) static void find_next(void) {
    if (LOAD(next.execve)) return;
    next.execvpe = NEXT(execvpe), next.fexecve = NEXT(fexecve);
    next.posix_spawn = next_spawn("posix_spawn"), next.posix_spawnp = next_spawn("posix_spawnp");
    STORE(next.execve, NEXT(execve));
}

static bool is_for_another_processor(const char *program) {
    char head[20] = "";
    int file = program ? open(program, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    if (file >= 0) read(file, head, sizeof head), close(file);
    return starts_with((Text){head, sizeof head}, TEXT("\177ELF")) && head[18] != (char)ELF_MACHINE;
}

/* Where ld.so cannot load the library, as in a chroot or a 32-bit program, it prints an error. */
static bool can_preload(Orders *orders, Environment variables, const char *program) {
    FOR_EACH_RECORD (record, orders) {
        Text words = record->role == LOADER ? record->words : NONE;
        next_word(orders, &words);
        Text entry = next_word(orders, &words);
        if (!starts_with(entry, TEXT("/"))) continue;
        Text path = JOINED(&orders->room, entry);
        if (orders->room.has_overflowed || access(path.at, R_OK)) return false;
    }
    /* ldd sets this, and packagers bundle whatever it lists. */
    if (value_in(variables, TEXT("LD_TRACE_LOADED_OBJECTS")).at) return false;
    return !is_for_another_processor(program);
}

APART void hold_child(Text text, Environment variables, const char *program, char *space,
                      Changes *changes) {
    Orders orders;
    if (!take_up(&orders, text, variables, space, changes)) return;
    keep_lists(&orders, LOADER, can_preload(&orders, variables, program), variables, changes);
    keep_lists(&orders, LISTED, true, variables, changes);
    judge_arrival(&orders, variables, changes);
}

/* Put held `variables` in place of those given. After vfork only the stack is safe, so this is a
 * macro: the new ones must last until the caller returns. */
#define HOLD(variables, program)                                                            \
    find_next();                                                                            \
    Text orders = orders_in(variables);                                                     \
    char space[space_for(orders)];                                                          \
    Changes changes;                                                                        \
    hold_child(orders, variables, program, space, &changes);                                \
    size_t size = changes.count ? size_of(variables) : 0;                                   \
    char *copy[size + changes.count + 1], bytes[length_of(&changes)];                       \
    copy_with(&changes, variables, size, copy, &(Room){.at = bytes, .size = sizeof bytes}); \
    if (changes.count) variables = copy

/* NULL if the C library has yet to look for the file on PATH. */
static const char *if_a_path(const char *file) {
    return contains(text_of(file), TEXT("/")) ? file : NULL;
}

int execve(const char *path, Words words, Environment variables) {
    HOLD(variables, path);
    return next.execve(path, words, variables);
}

int execvpe(const char *file, Words words, Environment variables) {
    HOLD(variables, if_a_path(file));
    return next.execvpe(file, words, variables);
}

int fexecve(int descriptor, Words words, Environment variables) {
    HOLD(variables, NULL);
    return next.fexecve(descriptor, words, variables);
}

int posix_spawn(int *pid, const char *path, const void *actions, const void *attributes,
                Words words, Environment variables) {
    HOLD(variables, path);
    return next.posix_spawn(pid, path, actions, attributes, words, variables);
}

int posix_spawnp(int *pid, const char *file, const void *actions, const void *attributes,
                 Words words, Environment variables) {
    HOLD(variables, if_a_path(file));
    return next.posix_spawnp(pid, file, actions, attributes, words, variables);
}

/* The C library's own forms of the rest would go straight to the kernel. */

EXPORT int execv(const char *path, Words words) { return execve(path, words, environ); }

EXPORT int execvp(const char *file, Words words) { return execvpe(file, words, environ); }

/* `rest` has the words after the first, then NULL, and then perhaps the variables. */
static int execute_list(__typeof__(&execve) execute, const char *file, const char *word,
                        va_list *rest, bool has_variables) {
    va_list counted;
    va_copy(counted, *rest);
    size_t count = 0;
    for (const char *each = word; each; each = va_arg(counted, char *)) count++;
    va_end(counted);
    char *words[count + 1];
    words[0] = (char *)word;
    for (size_t i = 1; i <= count; i++) words[i] = va_arg(*rest, char *);
    return execute(file, words, has_variables ? va_arg(*rest, Environment) : environ);
}

#define WITH_A_LIST(name, execute, has_variables)                             \
    EXPORT int name(const char *file, const char *word, ...) {                \
        va_list rest;                                                         \
        va_start(rest, word);                                                 \
        int status = execute_list(execute, file, word, &rest, has_variables); \
        va_end(rest);                                                         \
        return status;                                                        \
    }

WITH_A_LIST(execl, execve, false)
WITH_A_LIST(execlp, execvpe, false)
WITH_A_LIST(execle, execve, true)
