#include "orders.h"

#include "libc.h"

static const char *const ROLES[OTHER] = {
    "cards", "driver", "foreign", "alias", "runtime", "pinned", "listed", "loader", "ids", "vulkan",
};
static const struct {
    char plain, escaped[4];
} ESCAPES[] = {{'%', "%25"}, {'|', "%7C"}, {' ', "%20"}};

Text next_word(Orders *orders, Text *words) {
    Text word = cut(words, ' ');
    if (same(word, TEXT("%00"))) return TEXT("");
    if (first_part(word, '%').length == word.length) return word;
    while (word.length) {
        Text plain = first(word, 1), taken = plain;
        for (size_t i = 0; i < COUNT(ESCAPES); i++)
            if (starts_with(word, TEXT(ESCAPES[i].escaped)))
                plain = (Text){&ESCAPES[i].plain, 1}, taken = TEXT(ESCAPES[i].escaped);
        add(&orders->room, plain);
        word = after(word, taken.length);
    }
    return finish(&orders->room);
}

static void add_escaped(Room *room, Text text) {
    for (; text.length; text = after(text, 1)) {
        Text spelt = first(text, 1);
        for (size_t i = 0; i < COUNT(ESCAPES); i++)
            if (*text.at == ESCAPES[i].plain) spelt = TEXT(ESCAPES[i].escaped);
        add(room, spelt);
    }
}

int count_words(Text words) {
    int count = 0;
    FOR_EACH_PART (word, words, ' ') count++;
    return count;
}

Variable *watched(Orders *orders, Text name) {
    FOR_EACH_VARIABLE (each, orders)
        if (same(each->name, name)) return each;
    return NULL;
}

/* Two records may be about one variable. NULL if it has no name, or is one too many. */
static Variable *watch(Orders *orders, Text setting) {
    Text name = cut(&setting, '=');
    Variable *variable = watched(orders, name);
    if (!name.length || (!variable && orders->variable_count == MOST_VARIABLES)) return NULL;
    if (!variable) variable = &orders->variables[orders->variable_count++];
    *variable = (Variable){.name = name, .selected = setting, .before = setting, .value = setting};
    return variable;
}

/* `card_count` is that of the last CARDS. False if the record is damaged, or passes a limit. */
static bool read_record(Orders *orders, Text words, int *card_count) {
    Text name = cut(&words, ' ');
    Record record = {.role = CARDS};
    while (record.role < OTHER && !same(name, text_of(ROLES[record.role]))) record.role++;
    bool is_unheeded = !orders->keeps && (record.role == FOREIGN || record.role == ALIAS);
    if (record.role == OTHER || is_unheeded) return true;

    if (record.role >= DRIVER && record.role <= PINNED) {
        if (!(record.variable = watch(orders, next_word(orders, &words)))) return false;
        record.value = next_word(orders, &words);
        record.template = words.at ? next_word(orders, &words) : TEXT("{}");
    }
    record.words = words;
    int count = count_words(words);
    if (record.role == CARDS) *card_count = count;
    if ((record.role == DRIVER || record.role == RUNTIME) && count != *card_count) return false;
    if ((record.role == LISTED || record.role == LOADER) && count < 2) return false;
    if (count > MOST_CARDS || orders->record_count == MOST_RECORDS) return false;
    orders->records[orders->record_count++] = record;
    return true;
}

/* Schedulers and ssh carry variables on to places that have devices of their own. */
static bool is_in_scope(Orders *orders, Text machine, Text job, Environment variables) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    Text separator = NONE;
    FOR_EACH_RECORD (record, orders) {
        FOR_EACH_PART (name, record->role == IDS ? record->words : NONE, ' ') {
            Text id = value_in(variables, name);
            if (id.at) ADD(&orders->room, separator, id), separator = TEXT(".");
        }
    }
    Text here = finish(&orders->room);
    return same(text_of(host), machine) && (!here.length || same(here, job));
}

static void read_moves(Orders *orders, Text note) {
    while (note.at) {
        Text setting = next_word(orders, &note);
        Variable *variable = watched(orders, cut(&setting, '='));
        if (variable) variable->before = variable->value = setting;
    }
}

Reading read_orders(Orders *orders, Text text, Environment variables, char *space) {
    orders->record_count = orders->variable_count = 0;
    orders->room = (Room){.at = space, .size = space_for(text)};
    /* They are empty once the guard has ended. Release 0.2.0 writes one word, for its own hook. */
    if (count_words(text) < 2) return NOT_IN_FORCE;
    if (text.length > MOST_BYTES) return UNREADABLE;

    Text head = cut(&text, '|'), mode = next_word(orders, &head);
    Text machine = next_word(orders, &head), job = next_word(orders, &head);
    orders->keeps = same(mode, TEXT("keep"));
    if (!job.at || head.at || !(orders->keeps || same(mode, TEXT("warn")))) return UNREADABLE;
    int card_count = 0;
    FOR_EACH_PART (record, text, '|')
        if (!read_record(orders, record, &card_count)) return UNREADABLE;
    if (!is_in_scope(orders, machine, job, variables)) return NOT_IN_FORCE;
    read_moves(orders, value_in(variables, MOVED));
    return orders->room.has_overflowed ? UNREADABLE : IN_FORCE;
}

Text note_on_moves(Orders *orders) {
    int count = 0;
    FOR_EACH_VARIABLE (each, orders) {
        if (same(each->value, each->selected)) continue;
        if (count++) add(&orders->room, TEXT(" "));
        add_escaped(&orders->room, each->name);
        if (each->value.at) add(&orders->room, TEXT("="));
        add_escaped(&orders->room, each->value);
    }
    return finish(&orders->room);
}
