#include "guard.h"

#include "rule.h"

enum { LONGEST_QUOTE = 80, LONGEST_LIST_OF_CARDS = 256 };

static void add_quoted(Room *room, Text value) {
    add(room, TEXT("'"));
    for (Text rest = first(value, LONGEST_QUOTE); rest.length; rest = after(rest, 1))
        add(room, *rest.at >= ' ' && *rest.at <= '~' ? first(rest, 1) : TEXT("?"));
    add(room, value.length > LONGEST_QUOTE ? TEXT("...'") : TEXT("'"));
}

static void add_write(Room *room, const Variable *variable) {
    if (variable->written.at) {
        ADD(room, variable->name, TEXT("="));
        add_quoted(room, variable->written);
    } else {
        ADD(room, TEXT("no "), variable->name);
    }
}

/* What the writes now mean, for whoever goes on to use a device. Empty if they stand. */
static Text line_on(Orders *orders, Room *shown) {
    /* Under `warn` the other masks stay as they are. So a write is at fault if the rule would
     * have changed one of those to match it. */
    bool is_each_at_fault = false;
    FOR_EACH_VARIABLE (each, orders)
        is_each_at_fault |= !orders->keeps && !each->is_written && !same(each->value, each->before);
    Room *line = &orders->room;
    int count = 0;
    FOR_EACH_VARIABLE (each, orders) {
        if (!each->is_written || !(each->is_overruled || is_each_at_fault)) continue;
        if (count++) add(line, TEXT(" and "));
        add_write(line, each);
    }
    if (count && orders->keeps) {
        add(line, TEXT("; among the job's devices, that now means "));
        add(line, shown->used ? finish(shown) : TEXT("cpu"));
        if (shown->has_overflowed) add(line, TEXT(".."));
        add(line, TEXT(". With DEVSEL_GUARD=off, the program's own value would win."));
    } else if (count) {
        add(line,
            TEXT("; the job may have left its selection. DEVSEL_GUARD=keep would prevent it."));
    }
    return finish(line);
}

static void change_if_other(Changes *changes, Environment variables, Text name, Text value) {
    if (!same(value, value_in(variables, name))) change(changes, name, value);
}

/* The notes are emptied and never removed. To add or remove a variable is to move the others,
 * while another thread may be reading them. */
static void judge(Orders *orders, Environment variables, Changes *changes) {
    char names[LONGEST_LIST_OF_CARDS];
    Room shown = {.at = names, .size = sizeof names};
    apply_rule(orders, &shown);
    Text line = line_on(orders, &shown), moves = note_on_moves(orders);
    /* So long a mask is unreadable, and means the whole selection. */
    if (orders->room.has_overflowed) {
        line = moves = TEXT("");
        FOR_EACH_VARIABLE (each, orders) each->value = each->selected;
    }
    bool is_old_line_void = false;
    FOR_EACH_VARIABLE (each, orders) {
        is_old_line_void |= each->is_steering && !same(each->value, each->before);
        if (orders->keeps || each->is_written)
            change_if_other(changes, variables, each->name,
                            orders->keeps ? each->value : each->written);
    }
    if (orders->keeps) change_if_other(changes, variables, MOVED, moves);
    if (line.length || is_old_line_void) change_if_other(changes, variables, UNSAID, line);
}

void judge_arrival(Orders *orders, Environment variables, Changes *changes) {
    bool is_any_written = false;
    FOR_EACH_VARIABLE (each, orders) {
        each->written = value_in(variables, each->name);
        each->is_written = !same(each->written, each->before);
        is_any_written |= each->is_written;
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
        Text words = record->words;
        Text name = next_word(orders, &words);
        Text entry = next_word(orders, &words);
        Text list = value_in(variables, name), found = find_part(list, ':', entry);
        Text others = list.length ? list : next_word(orders, &words);
        if (orders->room.has_overflowed) return;
        if (is_wanted && !found.at)
            add_change(changes, (Change){name, {entry, others.at ? TEXT(":") : NONE, others}});
        if (found.at && !is_wanted) add_change(changes, without(name, list, found));
    }
}
