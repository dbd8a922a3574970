#include "notes.h"

#include "libc.h"

enum { LONGEST_VARIABLE = 1 << 17 }; /* Linux passes on no longer one. */

/* LASTING of _devsel_hook/notes.py. Copies of the values outlast clearenv and setproctitle. */
static const char *const LASTING[] = {"_DEVSEL_GUARD", "_DEVSEL_RECORD", "_DEVSEL_LEASES",
                                      "_DEVSEL_LOCKS", "_DEVSEL_CAP"};
static const char *remembered[COUNT(LASTING)];

static Line line;
static bool has_complained;

void remember_arrival(Environment variables) {
    static char copies[COUNT(LASTING) * LONGEST_VARIABLE];
    Room room = {.at = copies, .size = sizeof copies};
    for (size_t i = 0; i < COUNT(LASTING); i++) {
        Text value = value_in(variables, text_of(LASTING[i]));
        if (value.at && value.length < LONGEST_VARIABLE)
            STORE(remembered[i], JOINED(&room, value).at);
    }
}

/* It takes empty orders to end the guard, since a program that tidies up removes them too. An old
 * copy is never freed, since another thread may be starting a child with it. */
void remember_write(Text name, Text value) {
    if (same(name, GUARD) && !value.at) return;
    for (size_t i = 0; i < COUNT(LASTING); i++)
        if (same(name, text_of(LASTING[i])) && !same(value, text_of(remembered[i])))
            STORE(remembered[i], value.at ? strdup(value.at) : NULL);
}

Text orders_in(Environment variables) {
    Text text = value_in(variables, GUARD);
    return text.at ? text : text_of(LOAD(remembered[0]));
}

static void say(Text verb, Text rest) {
    char bytes[1024];
    Room room = {.at = bytes, .size = sizeof bytes - 1};
    ADD(&room, TEXT("devsel: "), text_of(program_invocation_short_name), verb, rest);
    bytes[room.used] = '\n';
    write(2, bytes, room.used + 1);
}

static void complain_once(Environment variables, Changes *changes) {
    if (value_in(variables, UNHELD).at) return;
    if (!LOAD(has_complained))
        say(TEXT(" may leave the job's devices, "),
            TEXT("since the guard's orders are damaged or too long."));
    STORE(has_complained, true);
    change(changes, UNHELD, TEXT("1"));
}

bool take_up(Orders *orders, Text text, Environment variables, char *space, Changes *changes) {
    changes->count = 0;
    Reading reading = read_orders(orders, text, variables, space);
    if (reading == UNREADABLE) complain_once(variables, changes);
    if (reading != IN_FORCE) return false;
    bool is_from_nothing = !value_in(variables, GUARD).at;
    for (size_t i = 0; is_from_nothing && i < COUNT(LASTING); i++) {
        Text name = text_of(LASTING[i]), value = text_of(LOAD(remembered[i]));
        if (value.at && !value_in(variables, name).at) change(changes, name, value);
    }
    if (LOAD(line) == SAID_LINE && value_in(variables, UNSAID).length)
        change(changes, UNSAID, TEXT(""));
    return true;
}

void expect_line(Line whose) { STORE(line, whose); }

bool is_line_due(void) { return LOAD(line) == INHERITED_LINE || LOAD(line) == OWN_LINE; }

void say_line(Environment variables) {
    Line due = LOAD(line);
    STORE(line, SAID_LINE);
    Text unsaid = value_in(variables, UNSAID);
    if (due == SAID_LINE || !unsaid.length) return;
    say(due == OWN_LINE ? TEXT(" asks for ") : TEXT(" was started with "), unsaid);
}
