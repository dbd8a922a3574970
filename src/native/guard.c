#include "guard.h"

#include "rule.h"

enum { LONGEST_QUOTE = 80, LONGEST_LIST_OF_CARDS = 256 };

static void add_quoted(Room *room, Text value) {
    add(room, TEXT("'"));
    for (Text rest = first(value, LONGEST_QUOTE); rest.length; rest = after(rest, 1))
        add(room, *rest.at >= ' ' && *rest.at <= '~' ? first(rest, 1) : TEXT("?"));
    add(room, value.length > LONGEST_QUOTE ? TEXT("...'") : TEXT("'"));
}

/* The line that says what the write means, from its third word on. NONE if there is no need. */
static Text line_on(Orders *orders, Room *shown) {
    bool has_side_effect = false;
    FOR_EACH_VARIABLE (each, orders)
        has_side_effect |= !each->is_written && !same(each->value, each->before);
    Room *line = &orders->room;
    Text separator = NONE;
    FOR_EACH_VARIABLE (each, orders) {
        /* Under `warn`, the variables that would have had to follow the write do not. */
        if (!each->is_written || !(each->is_overruled || (has_side_effect && !orders->keeps)))
            continue;
        add(line, separator), separator = TEXT(" and ");
        if (each->written.at)
            ADD(line, each->name, TEXT("=")), add_quoted(line, each->written);
        else
            ADD(line, TEXT("no "), each->name);
    }
    if (!separator.at) return NONE;
    if (!orders->keeps)
        return JOINED(
            line,
            TEXT("; the job may have left its selection. DEVSEL_GUARD=keep would prevent it."));
    return JOINED(line, TEXT("; among the job's devices, that now means "),
                  shown->used ? finish(shown) : TEXT("cpu"),
                  shown->has_overflowed ? TEXT("..") : NONE,
                  TEXT(". With DEVSEL_GUARD=off, the program's own value would win."));
}

static void change_if_other(Changes *changes, Environment variables, Text name, Text value) {
    if (!same(value, value_in(variables, name))) change(changes, name, value);
}

static void judge(Orders *orders, Environment variables, Changes *changes) {
    char names[LONGEST_LIST_OF_CARDS];
    Room shown = {.at = names, .size = sizeof names};
    apply_rule(orders, &shown);
    Text line = line_on(orders, &shown), moves = note_on_moves(orders);
    if (orders->room
            .has_overflowed) { /* So long a mask is unreadable, and means the whole selection. */
        line = moves = NONE;
        FOR_EACH_VARIABLE (each, orders) each->value = each->selected;
    }
    bool is_new_meaning = false;
    FOR_EACH_VARIABLE (each, orders) {
        is_new_meaning |= !same(each->value, each->before) && each->is_steering;
        if (orders->keeps)
            change_if_other(changes, variables, each->name, each->value);
        else if (each->is_written)
            change_if_other(changes, variables, each->name, each->written);
    }
    if (orders->keeps) change_if_other(changes, variables, MOVED, moves);
    if (line.at || is_new_meaning) change_if_other(changes, variables, UNSAID, line);
}

void judge_arrival(Orders *orders, Environment variables, Changes *changes) {
    bool is_any_written = false;
    FOR_EACH_VARIABLE (each, orders) {
        each->written = value_in(variables, each->name);
        is_any_written |= each->is_written = !same(each->written, each->before);
    }
    if (is_any_written) judge(orders, variables, changes);
}

void judge_write(Orders *orders, Environment variables, Variable *variable, Text value,
                 Changes *changes) {
    variable->written = value;
    variable->is_written = !same(value, variable->before);
    /* Python's guard writes its note first, so what it has judged passes here as it is. */
    if (variable->is_written)
        judge(orders, variables, changes);
    else
        change_if_other(changes, variables, variable->name, value);
}

/* `list` without its part `found`, and without the colon on one side of that. */
static Change without(Text name, Text list, Text found) {
    Text head = first(list, found.at - list.at), tail = after(list, head.length + found.length);
    if (tail.length) return (Change){name, {head, after(tail, 1)}};
    return (Change){name, {head.length ? first(head, head.length - 1) : NONE}};
}

void keep_lists(Orders *orders, Role role, bool is_wanted, Environment variables,
                Changes *changes) {
    FOR_EACH_RECORD (record, orders) {
        if (record->role != role) continue;
        Text words = record->words, name = next_word(orders, &words),
             entry = next_word(orders, &words);
        Text list = value_in(variables, name), found = find_part(list, ':', entry);
        Text others = list.length ? list : next_word(orders, &words);
        if (orders->room.has_overflowed) return;
        if (is_wanted && !found.at)
            add_change(changes, (Change){name, {entry, others.at ? TEXT(":") : NONE, others}});
        if (found.at && !is_wanted) add_change(changes, without(name, list, found));
    }
}
