/* The guard's orders, as _devsel_hook/orders.py reads them. docs/architecture.md has the format. */
#pragma once
#include "environment.h"

/* The notes of _devsel_hook/notes.py. */
#define GUARD TEXT("_DEVSEL_GUARD")
#define MOVED TEXT("_DEVSEL_MOVED")
#define UNSAID TEXT("_DEVSEL_UNSAID")
#define UNHELD TEXT("_DEVSEL_UNHELD")

/* These bound the stack that a call takes. docs/reference/guard.md states them. */
enum { MOST_BYTES = 32768, MOST_CARDS = 128, MOST_VARIABLES = 24, MOST_RECORDS = 40 };

typedef enum {
    CARDS,
    DRIVER,
    FOREIGN,
    ALIAS,
    RUNTIME,
    PINNED,
    LISTED,
    LOADER,
    IDS,
    VULKAN,
    OTHER
} Role;

/* A watched variable: as the selection has it, before a write, as written, and as it is to be. */
typedef struct {
    Text name, selected, before, written, value;
    bool is_written, is_overruled, is_steering;
} Variable;

/* Those from DRIVER to PINNED have a variable. `words` are the rest, which `next_word` takes. */
typedef struct {
    Role role;
    Variable *variable;
    Text value, template, words;
} Record;

typedef struct {
    bool keeps;
    Record records[MOST_RECORDS];
    Variable variables[MOST_VARIABLES];
    int record_count, variable_count;
    Room room; /* For every text that is made while the orders are followed. */
} Orders;

typedef enum { IN_FORCE, NOT_IN_FORCE, UNREADABLE } Reading;

#define FOR_EACH_RECORD(record, orders)                                                           \
    for (Record *record = (orders)->records; record < (orders)->records + (orders)->record_count; \
         record++)
#define FOR_EACH_VARIABLE(each, orders)        \
    for (Variable *each = (orders)->variables; \
         each < (orders)->variables + (orders)->variable_count; each++)

/* The size of the `space` that `read_orders` needs. */
static inline size_t space_for(Text text) { return 1024 + 2 * first(text, MOST_BYTES).length; }

/* Read `text` for a process that has `variables`. Each variable is as the guard last left it. */
Reading read_orders(Orders *orders, Text text, Environment variables, char *space);

/* The note by which a child tells what the guard has left. Empty if all is as it was selected. */
Text note_on_moves(Orders *orders);

Variable *watched(Orders *orders, Text name);
Text next_word(Orders *orders, Text *words);
int count_words(Text words);
