/* An environment, and changes to one. */
#pragma once
#include "text.h"

enum { MOST_CHANGES = 40 };

typedef char *const *Environment;

/* The new value is the pieces in a row. A first piece of NONE removes the variable. */
typedef struct {
    Text name, pieces[3];
} Change;

typedef struct {
    Change at[MOST_CHANGES];
    int count;
} Changes;

static inline size_t size_of(Environment variables) {
    size_t size = 0;
    while (variables && variables[size]) size++;
    return size;
}

static inline bool is_entry_for(const char *entry, Text name) {
    for (size_t i = 0; i < name.length; i++)
        if (entry[i] != name.at[i] || !entry[i]) return false;
    return entry[name.length] == '=';
}

static inline Text value_in(Environment variables, Text name) {
    for (; variables && *variables; variables++)
        if (is_entry_for(*variables, name)) return text_of(*variables + name.length + 1);
    return NONE;
}

/* It replaces an earlier change to the same variable. */
static inline void add_change(Changes *changes, Change new) {
    int place = 0;
    while (place < changes->count && !same(changes->at[place].name, new.name)) place++;
    if (place == changes->count && place < MOST_CHANGES) changes->count++;
    if (place < changes->count) changes->at[place] = new;
}

static inline void change(Changes *changes, Text name, Text value) {
    add_change(changes, (Change){name, {value}});
}

/* The room that the changes take as entries. */
static inline size_t length_of(const Changes *changes) {
    size_t length = 1;
    for (const Change *each = changes->at; each < changes->at + changes->count; each++) {
        length += each->name.length + sizeof "=";
        for (size_t i = 0; i < COUNT(each->pieces); i++) length += each->pieces[i].length;
    }
    return length;
}

static inline char *entry_for(const Change *one, Room *room) {
    ADD(room, one->name, TEXT("="), one->pieces[0], one->pieces[1], one->pieces[2]);
    return (char *)finish(room).at;
}

/* Copy the first `size` variables. `copy` needs a place for those and each change, and one more. */
static inline void copy_with(const Changes *changes, Environment variables, size_t size,
                             char **copy, Room *room) {
    for (; size && *variables; size--, variables++) {
        bool is_changed = false;
        for (int i = 0; i < changes->count; i++)
            is_changed |= is_entry_for(*variables, changes->at[i].name);
        if (!is_changed) *copy++ = *variables;
    }
    for (int i = 0; i < changes->count; i++)
        if (changes->at[i].pieces[0].at) *copy++ = entry_for(&changes->at[i], room);
    *copy = NULL;
}
