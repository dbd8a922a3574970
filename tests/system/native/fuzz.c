/* Follow orders and judge variables as the libraries do, for the sanitizers to watch.
 *
 * stdin has environments: each entry ends in NUL, and an empty entry ends the environment. Every
 * string gets a block of its own, so that a read past its end is caught. It prints how many orders
 * were in force, not in force and unreadable. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "guard.h"

static void make(const Changes *changes, Environment variables) {
    size_t size = size_of(variables);
    char **copy = malloc((size + changes->count + 1) * sizeof *copy);
    Room room = {.at = malloc(length_of(changes)), .size = length_of(changes)};
    copy_with(changes, variables, size, copy, &room);
    if (room.has_overflowed) abort();
    free(copy), free(room.at);
}

static Reading follow(Environment variables, bool is_arrival) {
    Text text = value_in(variables, GUARD);
    char *space = malloc(space_for(text));
    Orders orders;
    Changes changes = {.count = 0};
    Reading reading = read_orders(&orders, text, variables, space);
    if (reading == IN_FORCE) {
        keep_lists(&orders, LOADER, is_arrival, variables, &changes);
        keep_lists(&orders, LISTED, !is_arrival, variables, &changes);
        if (is_arrival)
            judge_arrival(&orders, variables, &changes);
        else if (orders.variable_count)
            judge_write(&orders, variables, orders.variables, value_in(variables, TEXT("WRITTEN")),
                        &changes);
        make(&changes, variables);
    }
    free(space);
    return reading;
}

int main(void) {
    char *variables[256], *entry = NULL;
    size_t count = 0, size = 0, readings[3] = {0};
    while (getdelim(&entry, &size, '\0', stdin) > 0) {
        if ((variables[count++] = *entry ? strdup(entry) : NULL)) continue;
        readings[follow(variables, true)]++;
        follow(variables, false);
        while (count) free(variables[--count]);
    }
    free(entry);
    printf("[%zu, %zu, %zu]\n", readings[IN_FORCE], readings[NOT_IN_FORCE], readings[UNREADABLE]);
}
