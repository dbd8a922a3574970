/* The preloaded library, as it holds the process that it is in: at the start, and at each write.
 *
 * It corrects `environ` itself, since HIP walks that and never calls getenv. It calls the C
 * library's setenv only through `next`, since a program such as bash has one of its own. */
#include "children.h"
#include "guard.h"
#include "libc.h"
#include "locks.h"
#include "notes.h"

EXPORT char *getenv(const char *name);
EXPORT int setenv(const char *name, const char *value, int overwrites);
EXPORT int unsetenv(const char *name);
EXPORT int putenv(char *entry);
EXPORT int clearenv(void);
EXPORT int system(const char *command);
EXPORT void *popen(const char *command, const char *mode);

/* These do not find the library in their variables, though the children that they start get it.
 * A script may load an allocator only if LD_PRELOAD is empty. The others pass their variables to a
 * machine or a container that may lack the file, where every program would then print an error. */
#define UNAWARE_PROGRAMS \
    TEXT("sh bash dash ksh zsh sbatch salloc srun qsub bsub flux apptainer singularity")

enum { LARGEST_ENVIRONMENT = 32768, ROOM_AT_THE_START = 1 << 20, MOST_REFUSED_REMOVALS = 100 };

static struct {
    __typeof__(&getenv) getenv;
    __typeof__(&setenv) setenv;
    __typeof__(&unsetenv) unsetenv;
    __typeof__(&putenv) putenv;
    __typeof__(&clearenv) clearenv;
    __typeof__(&system) system;
    __typeof__(&popen) popen;
} next;

/* Held while a write is judged and made. */
static Mutex lock;

/* The start. */

/* A variable that the kernel's array has is changed in place, since Go reads that array and not
 * `environ`. More lies behind its end, so it cannot shrink, and a removal there only empties the
 * value. To add or remove a variable, `environ` has to become a copy. */
static void change_first_environ(const Changes *changes) {
    static char bytes[ROOM_AT_THE_START], *copy[LARGEST_ENVIRONMENT + MOST_CHANGES + 1];
    Room room = {.at = bytes, .size = sizeof bytes};
    bool needs_a_copy = false;
    for (const Change *each = changes->at; each < changes->at + changes->count; each++) {
        needs_a_copy |= !each->pieces[0].at || !value_in(environ, each->name).at;
        char *entry = entry_for(each, &room);
        for (char **place = environ; *place && !room.has_overflowed; place++)
            if (is_entry_for(*place, each->name)) *place = entry;
    }
    size_t size = size_of(environ);
    if (!needs_a_copy || size > LARGEST_ENVIRONMENT) return;
    copy_with(changes, environ, size, copy, &room);
    if (!room.has_overflowed) environ = copy;
}

static APART void hold_arrival(void) {
    Text text = value_in(environ, GUARD);
    char space[space_for(text)];
    Orders orders;
    Changes changes;
    if (take_up(&orders, text, environ, space, &changes)) {
        remember_arrival(environ);
        join_the_job(value_in(environ, TEXT("_DEVSEL_LOCKS")));
        Text program = text_of(program_invocation_short_name);
        bool is_unaware = find_part(UNAWARE_PROGRAMS, ' ', program).at;
        keep_lists(&orders, LOADER, !is_unaware, environ, &changes);
        keep_lists(&orders, LISTED, true, environ, &changes);
        judge_arrival(&orders, environ, &changes);
    }
    change_first_environ(&changes);
    if (value_in(environ, UNSAID).length) expect_line(INHERITED_LINE);
}

/* Another library's constructor may start a runtime before ours has run. So the first getenv comes
 * here too. That may be an allocator's, so nothing here allocates. */
static void start(void) {
    static bool has_started;
    if (LOAD(has_started) || !environ) return;
    STORE(has_started, true);
    hold_arrival();
}

static void unlock_after_fork(void) { lock = (Mutex){{0}}; }

__attribute__((constructor)) static void prepare(void) {
    if (LOAD(next.getenv)) return;
    start();
    if (__register_atfork) __register_atfork(NULL, NULL, unlock_after_fork, NULL);
    next.setenv = NEXT(setenv), next.unsetenv = NEXT(unsetenv), next.putenv = NEXT(putenv);
    next.clearenv = NEXT(clearenv), next.system = NEXT(system), next.popen = NEXT(popen);
    STORE(next.getenv, NEXT(getenv));
}

/* Reads. A process that asks for a watched variable is about to use a device. */

static APART bool is_watched(Text text, Text name) {
    char space[space_for(text)];
    Orders orders;
    return read_orders(&orders, text, environ, space) == IN_FORCE && watched(&orders, name);
}

char *getenv(const char *name) {
    start();
    Text text = is_line_due() ? orders_in(environ) : NONE;
    if (contains(text, text_of(name)) && is_watched(text, text_of(name))) say_line(environ);
    return LOAD(next.getenv) ? next.getenv(name) : (char *)value_in(environ, text_of(name)).at;
}

/* Writes. */

static int make(const Changes *changes) {
    /* A value may lie in an entry that an earlier change frees, so all are copied first. */
    char bytes[length_of(changes)], *entries[MOST_CHANGES];
    Room room = {.at = bytes, .size = sizeof bytes};
    for (int i = 0; i < changes->count; i++) entries[i] = entry_for(&changes->at[i], &room);
    int status = 0;
    for (int i = 0; i < changes->count; i++) {
        char *name = entries[i], *value = name + changes->at[i].name.length + 1;
        value[-1] = '\0';
        bool is_set = changes->at[i].pieces[0].at;
        status |= is_set ? next.setenv(name, value, true) : next.unsetenv(name);
        if (*value && same(text_of(name), UNSAID)) expect_line(OWN_LINE);
    }
    return status;
}

/* A loop that removes variables until none is left would never end, if the masks always came back.
 * So this counts the removals of those since anything was last set. */
static int refused_removals;

static APART bool write_judged(Text text, Text name, Text value, int *status) {
    char space[space_for(text)];
    Orders orders;
    Changes changes = {.count = 0};
    if (read_orders(&orders, text, environ, space) != IN_FORCE) return false;
    Variable *variable = watched(&orders, name);
    if (!variable || refused_removals == MOST_REFUSED_REMOVALS) return false;
    refused_removals += !value.at;
    judge_write(&orders, environ, variable, value, &changes);
    *status = make(&changes);
    return true;
}

/* Make a write to a watched variable, and give its `status`. False for any other variable. */
static bool write_if_watched(Text name, Text value, int *status) {
    prepare();
    pthread_mutex_lock(&lock);
    if (value.at) refused_removals = 0;
    remember_write(name, value);
    Text text = orders_in(environ);
    bool is_written = contains(text, name) && write_judged(text, name, value, status);
    pthread_mutex_unlock(&lock);
    return is_written;
}

int setenv(const char *name, const char *value, int overwrites) {
    int status = 0;
    if (!overwrites && value_in(environ, text_of(name)).at) return 0;
    if (write_if_watched(text_of(name), text_of(value), &status)) return status;
    return next.setenv(name, value, overwrites);
}

int unsetenv(const char *name) {
    int status = 0;
    return write_if_watched(text_of(name), NONE, &status) ? status : next.unsetenv(name);
}

/* A watched variable gets a copy, since the program might go on to overwrite its entry. */
int putenv(char *entry) {
    int status = 0;
    Text value = text_of(entry), name = cut(&value, '=');
    return write_if_watched(name, value, &status) ? status : next.putenv(entry);
}

/* Make `environ` itself fit for a child. */
static APART void mend_environ(void) {
    pthread_mutex_lock(&lock);
    Text text = orders_in(environ);
    char space[space_for(text)];
    Changes changes;
    hold_child(text, environ, NULL, space, &changes);
    make(&changes);
    pthread_mutex_unlock(&lock);
}

int clearenv(void) {
    prepare();
    int status = next.clearenv();
    mend_environ();
    return status;
}

/* The C library starts the shell of these two by a way of its own, and gives it `environ`. */

int system(const char *command) {
    prepare();
    mend_environ();
    return next.system(command);
}

void *popen(const char *command, const char *mode) {
    prepare();
    mend_environ();
    return next.popen(command, mode);
}
