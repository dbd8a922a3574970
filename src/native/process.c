/* The preloaded library, as it holds the process that it is in: at the start, and at each write.
 *
 * It corrects `environ` itself, since HIP walks that and never calls getenv. It calls the C
 * library's setenv only through `next`, since a program such as bash has one of its own. */
#include "process.h"

EXPORT char *getenv(const char *name);
EXPORT int setenv(const char *name, const char *value, int overwrites);
EXPORT int unsetenv(const char *name);
EXPORT int putenv(char *entry);
EXPORT int clearenv(void);

/* These do not find the library in their variables, though the children that they start get it.
 * A script may load an allocator only if LD_PRELOAD is empty. The others pass their variables to a
 * machine or a container that may lack the file, where every program would then print an error. */
#define UNAWARE_PROGRAMS \
    TEXT("sh bash dash ksh zsh sbatch salloc srun qsub bsub flux apptainer singularity")

enum { LARGEST_ENVIRONMENT = 32768, ROOM_AT_THE_START = 1 << 20 };

/* The notes for a child whose environment was built from nothing. The values are copies, which
 * outlast clearenv and setproctitle. So it is empty orders that end the guard, and not missing
 * ones. */
static struct {
    const char *name, *value;
} lasting[] = {{"_DEVSEL_GUARD", NULL},
               {"_DEVSEL_RECORD", NULL},
               {"_DEVSEL_LEASES", NULL},
               {"_DEVSEL_CAP", NULL}};

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

static struct {
    __typeof__(&getenv) getenv;
    __typeof__(&setenv) setenv;
    __typeof__(&unsetenv) unsetenv;
    __typeof__(&putenv) putenv;
    __typeof__(&clearenv) clearenv;
} next;

static Mutex
    lock; /* Held while the environment is judged and changed. getenv never waits for it. */
static bool has_started, has_complained;
static enum {
    NO_LINE,
    INHERITED_LINE,
    OWN_LINE,
    SAID_LINE
} line; /* What is to become of UNSAID. */

static void say(Text verb, Text rest) {
    char bytes[1024];
    Room room = {.at = bytes, .size = sizeof bytes - 1};
    ADD(&room, TEXT("devsel: "), text_of(program_invocation_short_name), verb, rest);
    bytes[room.used] = '\n';
    write(2, bytes, room.used + 1);
}

Text orders_in(Environment variables) {
    Text text = value_in(variables, GUARD);
    return text.at ? text : text_of(LOAD(lasting[0].value));
}

/* Read the orders, and add the changes to the notes. False if no orders are in force. */
static bool take_up(Orders *orders, Text text, Environment variables, char *space,
                    Changes *changes) {
    changes->count = 0;
    Reading reading = read_orders(orders, text, variables, space);
    if (reading == UNREADABLE && !value_in(variables, UNHELD).at) {
        if (!LOAD(has_complained))
            say(TEXT(" and its children are not held on the job's devices: "),
                TEXT("_DEVSEL_GUARD is damaged, or is another release's, or passes the guard's "
                     "limits."));
        STORE(has_complained, true);
        change(changes, UNHELD, TEXT("1"));
    }
    for (size_t i = 0; reading == IN_FORCE && !value_in(variables, GUARD).at && i < COUNT(lasting);
         i++) {
        Text name = text_of(lasting[i].name), value = text_of(LOAD(lasting[i].value));
        if (value.at && !value_in(variables, name).at) change(changes, name, value);
    }
    if (LOAD(line) == SAID_LINE && value_in(variables, UNSAID).at) change(changes, UNSAID, NONE);
    return reading == IN_FORCE;
}

/* Children. */

static bool is_for_another_processor(const char *program) {
    unsigned char head[20] = {0};
    int file = program && *program ? open(program, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    if (file >= 0) read(file, head, sizeof head), close(file);
    return starts_with((Text){(char *)head, sizeof head}, TEXT("\177ELF")) &&
           head[18] != ELF_MACHINE;
}

/* Where the library cannot be loaded, as in a chroot or a 32-bit program, ld.so would print an
 * error. */
static bool can_preload(Orders *orders, Environment variables, const char *program) {
    FOR_EACH_RECORD (record, orders) {
        Text words = record->role == LOADER ? record->words : NONE;
        next_word(orders, &words);
        Text entry = next_word(orders, &words);
        if (starts_with(entry, TEXT("/")) && access(JOINED(&orders->room, entry).at, R_OK))
            return false;
    }
    bool is_ldd =
        value_in(variables, TEXT("LD_TRACE_LOADED_OBJECTS")).at; /* Packagers parse its list. */
    return !is_ldd && !is_for_another_processor(program);
}

void hold_child(Text text, Environment variables, const char *program, char *space,
                Changes *changes) {
    Orders orders;
    if (!take_up(&orders, text, variables, space, changes)) return;
    keep_lists(&orders, LOADER, can_preload(&orders, variables, program), variables, changes);
    keep_lists(&orders, LISTED, true, variables, changes);
    judge_arrival(&orders, variables, changes);
}

/* The start. */

/* Go reads the kernel's array and not `environ`, so that array gets what can be done in place. */
static void change_first_environ(const Changes *changes, Room *room) {
    static char *copy[LARGEST_ENVIRONMENT + MOST_CHANGES + 1];
    bool is_done = true;
    for (const Change *each = changes->at; each < changes->at + changes->count; each++) {
        is_done &= each->pieces[0].at && value_in(environ, each->name).at;
        char *entry = entry_for(each, room);
        for (char **place = environ; *place && !room->has_overflowed; place++)
            if (is_entry_for(*place, each->name)) *place = entry;
    }
    size_t size = size_of(environ);
    if (is_done || size > LARGEST_ENVIRONMENT) return;
    copy_with(changes, environ, size, copy, room);
    if (!room->has_overflowed) environ = copy;
}

/* Another library's constructor may start a runtime before ours has run. So the first getenv comes
 * here too. That may be an allocator's, so nothing here allocates. */
static void start(void) {
    static char bytes[ROOM_AT_THE_START];
    if (LOAD(has_started) || !environ || pthread_mutex_trylock(&lock)) return;
    STORE(has_started, true);
    Room room = {.at = bytes, .size = sizeof bytes};
    Text text = value_in(environ, GUARD);
    char space[space_for(text)];
    Orders orders;
    Changes changes;
    if (take_up(&orders, text, environ, space, &changes)) {
        for (size_t i = 0; i < COUNT(lasting); i++) {
            Text value = value_in(environ, text_of(lasting[i].name));
            if (value.at) STORE(lasting[i].value, JOINED(&room, value).at);
        }
        bool is_unaware =
            find_part(UNAWARE_PROGRAMS, ' ', text_of(program_invocation_short_name)).at;
        keep_lists(&orders, LOADER, !is_unaware, environ, &changes);
        keep_lists(&orders, LISTED, true, environ, &changes);
        judge_arrival(&orders, environ, &changes);
    }
    change_first_environ(&changes, &room);
    if (value_in(environ, UNSAID).at) STORE(line, INHERITED_LINE);
    pthread_mutex_unlock(&lock);
}

static void unlock_after_fork(void) { lock = (Mutex){{0}}; }

__attribute__((constructor)) static void prepare(void) {
    if (LOAD(next.getenv)) return;
    start();
    if (__register_atfork) __register_atfork(NULL, NULL, unlock_after_fork, NULL);
    next.setenv = NEXT(setenv), next.unsetenv = NEXT(unsetenv);
    next.putenv = NEXT(putenv), next.clearenv = NEXT(clearenv);
    STORE(next.getenv, NEXT(getenv));
}

/* Reads. A process that asks for a watched variable is about to use a device, so it gets the line.
 */

static bool is_line_due(void) { return LOAD(line) == INHERITED_LINE || LOAD(line) == OWN_LINE; }

__attribute__((noinline)) static void say_line_if_watched(Text text, Text name) {
    char space[space_for(text)];
    Orders orders;
    if (read_orders(&orders, text, environ, space) != IN_FORCE || !watched(&orders, name)) return;
    if (pthread_mutex_trylock(&lock)) return;
    Text unsaid = value_in(environ, UNSAID);
    if (is_line_due() && unsaid.at)
        say(LOAD(line) == OWN_LINE ? TEXT(" asks for ") : TEXT(" was started with "), unsaid);
    STORE(line, SAID_LINE);
    pthread_mutex_unlock(&lock);
}

char *getenv(const char *name) {
    start();
    if (is_line_due()) {
        Text text = value_in(environ, GUARD);
        if (contains(text, text_of(name))) say_line_if_watched(text, text_of(name));
    }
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
        const Change *each = &changes->at[i];
        char *name = entries[i], *value = name + each->name.length + 1;
        value[-1] = '\0';
        status |= each->pieces[0].at ? next.setenv(name, value, true) : next.unsetenv(name);
        if (same(text_of(name), UNSAID) && each->pieces[0].at) STORE(line, OWN_LINE);
    }
    return status;
}

static void remember(Text name, Text value) {
    for (size_t i = 0; i < COUNT(lasting); i++) {
        bool is_news =
            same(name, text_of(lasting[i].name)) && !same(value, text_of(lasting[i].value));
        /* The old copy is never freed, since another thread may be starting a child with it. */
        if (is_news && (value.at || !same(name, GUARD)))
            STORE(lasting[i].value, value.at ? strdup(value.at) : NULL);
    }
}

__attribute__((noinline)) static bool judge_and_make(Text text, Text name, Text value,
                                                     int *status) {
    char space[space_for(text)];
    Orders orders;
    if (read_orders(&orders, text, environ, space) != IN_FORCE || !watched(&orders, name))
        return false;
    /* A loop that removes the first variable until none is left would never end. */
    static int removals_of_the_first;
    if (!value.at && environ && *environ && is_entry_for(*environ, name) &&
        ++removals_of_the_first > 2)
        return false;
    Changes changes;
    changes.count = 0;
    judge_write(&orders, environ, watched(&orders, name), value, &changes);
    *status = make(&changes);
    return true;
}

/* Make a write to a watched variable, and give its `status`. False for any other variable. */
static bool write_if_watched(Text name, Text value, int *status) {
    prepare();
    pthread_mutex_lock(&lock);
    remember(name, value);
    Text text = orders_in(environ);
    bool is_watched = contains(text, name) && judge_and_make(text, name, value, status);
    pthread_mutex_unlock(&lock);
    return is_watched;
}

int setenv(const char *name, const char *value, int overwrites) {
    int status;
    prepare();
    if (!overwrites && name && next.getenv(name)) return 0;
    return write_if_watched(text_of(name), text_of(value), &status)
               ? status
               : next.setenv(name, value, overwrites);
}

int unsetenv(const char *name) {
    int status;
    return write_if_watched(text_of(name), NONE, &status) ? status : next.unsetenv(name);
}

/* A watched variable gets a copy, since the program might go on to overwrite its entry. */
int putenv(char *entry) {
    int status;
    Text value = text_of(entry), name = cut(&value, '=');
    return write_if_watched(name, value, &status) ? status : next.putenv(entry);
}

int clearenv(void) {
    prepare();
    int status = next.clearenv();
    mend_environ();
    return status;
}

void mend_environ(void) {
    prepare();
    pthread_mutex_lock(&lock);
    Text text = orders_in(environ);
    char space[space_for(text)];
    Changes changes;
    hold_child(text, environ, NULL, space, &changes);
    make(&changes);
    pthread_mutex_unlock(&lock);
}
