#include "rule.h"

enum { UNREADABLE_MASK = -1, NO_NUMBER = -1, MOST_PARTS_OF_A_CARD = 4 };

/* One of the job's cards, and the entry by which some mask names it. */
typedef struct {
    Text name, uuid, entry;
} Card;

typedef struct {
    Card *at;
    int count, capacity;
} Cards;

/* The job's cards of one backend. The masks are the foreign ones, the aliases and the runtime's. */
typedef struct {
    Record *cards, *driver, *runtime, *masks[MOST_RECORDS];
    int mask_count;
} Group;

/* Reading a mask. */

static int number_in(Text text) {
    int number = 0;
    if (!text.length || text.length > 9) return NO_NUMBER;
    for (size_t i = 0; i < text.length; i++) {
        if (text.at[i] < '0' || text.at[i] > '9') return NO_NUMBER;
        number = 10 * number + (text.at[i] - '0');
    }
    return number;
}

static bool is_number(Text text) { return number_in(text) != NO_NUMBER; }

static bool is_uuid(Text entry) {
    return starts_with_in_any_case(entry, TEXT("GPU-")) ||
           starts_with_in_any_case(entry, TEXT("MIG-"));
}

static bool names_a_device(Text entry) {
    Text part = entry, head = cut(&part, '.');
    return is_uuid(entry) ||
           (is_number(head) && (!part.at || same(part, TEXT("*")) || is_number(part)));
}

static bool names_nothing(Text entry) {
    FOR_EACH_PART (word, TEXT("none nodevfiles void cpu"), ' ')
        if (entry.length == word.length && starts_with_in_any_case(entry, word)) return true;
    return starts_with(entry, TEXT("-")) && is_number(after(entry, 1));
}

static bool is_litter(char character) {
    for (const char *litter = " \t\r\n'\"[]()"; *litter; litter++)
        if (*litter == character) return true;
    return false;
}

static Text stripped(Text text) {
    while (text.length && is_litter(text.at[0])) text = after(text, 1);
    while (text.length && is_litter(text.at[text.length - 1])) text.length--;
    return text;
}

static bool is_own(Text entry, Cards cards) {
    for (int i = 0; i < cards.count; i++)
        if (same(entry, cards.at[i].entry)) return true;
    return false;
}

/* SYCL's mask has terms, as in `opencl:cpu;level_zero:2,3`, of which the template's kind counts. */
static Text term_in(Text value, const Record *mask) {
    Text kind = last_part(first_part(mask->template, '{'), ';');
    FOR_EACH_PART (term, value, ';')
        if (starts_with(stripped(term), kind)) return stripped(term);
    return stripped(first_part(value, ';'));
}

/* How many entries a mask has: none if it hides everything. Those that fit go into `entries`. */
static int read_entries(Text value, const Record *mask, Cards cards, Text *entries) {
    if (!value.at) return UNREADABLE_MASK;
    if (same(value, mask->value)) return 0;
    int count = 0;
    FOR_EACH_PART (part, term_in(value, mask), ',') {
        Text text = stripped(part);
        if (!text.length) continue;
        Text entry = is_own(text, cards) ? text : stripped(last_part(text, ':'));
        if (names_nothing(entry)) return count; /* The runtimes stop there too. */
        if (text.at[0] == '!' || !(is_own(entry, cards) || names_a_device(entry)))
            return UNREADABLE_MASK;
        if (count < cards.capacity) entries[count] = entry;
        count++;
    }
    return count ? count : UNREADABLE_MASK;
}

static int count_entries(Text value, const Record *mask) {
    return read_entries(value, mask, (Cards){NULL, 0, 0}, NULL);
}

/* To hide another vendor's cards is not to hide these, unless their runtime reads that mask. */
static bool is_a_choice(Text value, const Record *mask) {
    bool is_heeded = mask->role != FOREIGN && mask->value.at;
    return value.at && (is_heeded || count_entries(value, mask) > 0);
}

static bool has_moved(const Record *mask) {
    return !same(mask->variable->value, mask->variable->selected);
}

/* What an entry means. */

static bool is_named_by(Card card, Text entry) {
    bool is_part_of_uuid = is_uuid(entry) && entry.length > TEXT("GPU-").length;
    return same(entry, card.entry) ||
           (is_part_of_uuid && starts_with_in_any_case(card.uuid, entry));
}

/* Which of the cards an entry means, and the `part` of that card which it names, such as ".1".
 *
 * For N cards, the numbers fall into runs of N. Those of a run that are not the job's own get the
 * job's remaining cards in order. So every run covers every card once. */
static int place_of(Text entry, Cards cards, Text *part) {
    *part = NONE;
    for (int place = 0; place < cards.count; place++)
        if (is_named_by(cards.at[place], entry)) return place;
    int number = number_in(first_part(entry, '.'));
    if (number == NO_NUMBER) return 0;
    *part = after(entry, first_part(entry, '.').length);

    int start = number - number % cards.count, others_before = number - start;
    for (int place = 0; place < cards.count; place++) {
        int own = number_in(cards.at[place].entry);
        if (own == number) return place;
        if (own >= start && own < number) others_before--;
    }
    for (int place = 0; place < cards.count; place++) {
        int own = number_in(cards.at[place].entry);
        bool is_remaining = own < start || own >= start + cards.count;
        if (is_remaining && others_before-- == 0) return place;
    }
    return 0;
}

static bool is_taken(Text entry, Text part, Cards taken) {
    for (int i = 0; i < taken.count; i++) {
        Text other = taken.at[i].entry;
        bool is_as_long = other.length == entry.length + part.length;
        if (is_as_long && starts_with(other, entry) &&
            starts_with(after(other, entry.length), part))
            return true;
    }
    return false;
}

/* An entry whose card is taken gets the next unused one, if there is one. */
static void take(Room *room, Text entry, Cards cards, Cards *taken) {
    Text named_part;
    int place = cards.count ? place_of(entry, cards, &named_part) : 0;
    for (int step = 0; step < cards.count; step++) {
        Card card = cards.at[(place + step) % cards.count];
        Text part = is_number(card.entry) ? named_part : NONE;
        if (is_taken(card.entry, part, *taken)) continue;
        if (part.length) card.name = JOINED(room, card.name, part);
        if (part.length) card.entry = JOINED(room, card.entry, part);
        taken->at[taken->count++] = card;
        return;
    }
}

/* Leave only the cards that the mask means. */
static void choose(Room *room, const Record *mask, Cards *cards) {
    Text entries[cards->capacity];
    Card places[cards->capacity];
    Cards chosen = {places, 0, cards->capacity};
    int count = read_entries(mask->variable->value, mask, *cards, entries);
    for (int i = 0; i < count && i < cards->capacity; i++) {
        /* Another vendor's parts are not those of these cards. */
        if (!mask->words.at && !is_own(entries[i], *cards))
            entries[i] = first_part(entries[i], '.');
        take(room, entries[i], *cards, &chosen);
    }
    mask->variable->is_overruled |= chosen.count != count;
    if (count == UNREADABLE_MASK) return;
    for (int i = 0; i < chosen.count; i++) {
        mask->variable->is_overruled |= !is_named_by(chosen.at[i], entries[i]);
        cards->at[i] = chosen.at[i];
    }
    cards->count = chosen.count;
}

/* Writing a mask. */

static void hide_all(const Record *mask) {
    bool stands = same(mask->variable->value, TEXT("-1")) && same(mask->template, TEXT("{}"));
    if (!stands) mask->variable->value = mask->value.at ? mask->value : TEXT("-1");
}

static void spell(Room *room, const Record *mask, Cards cards) {
    if (!cards.count) {
        hide_all(mask);
        return;
    }
    for (Text rest = mask->template; rest.length;) {
        bool is_the_place = starts_with(rest, TEXT("{}"));
        if (!is_the_place) add(room, first(rest, 1));
        for (int i = 0; is_the_place && i < cards.count; i++)
            ADD(room, i ? TEXT(",") : NONE, cards.at[i].entry);
        rest = after(rest, is_the_place ? 2 : 1);
    }
    mask->variable->value = finish(room);
}

static void add_number(Room *room, int number) {
    if (number > 9) add_number(room, number / 10);
    add(room, (Text){&"0123456789"[number % 10], 1});
}

/* The masks of a group, together. */

static void list_cards(Orders *orders, const Group *group, const Record *mask, Cards *cards) {
    Text words = group->cards->words, entries = mask ? mask->words : NONE;
    for (cards->count = 0; words.at; cards->count++) {
        Text uuid = next_word(orders, &words), name = cut(&uuid, '=');
        cards->at[cards->count] = (Card){name, uuid, next_word(orders, &entries)};
    }
}

static bool are_as_selected(Orders *orders, const Record *mask, Cards cards) {
    Text entries = mask->words;
    for (int i = 0; i < cards.count; i++)
        if (!same(cards.at[i].entry, next_word(orders, &entries))) return false;
    return !entries.at;
}

/* The cards that the driver's mask leaves, as the runtime's mask spells them. */
static void leave_by_driver(Orders *orders, const Group *group, Cards *cards) {
    if (group->driver && has_moved(group->driver)) {
        list_cards(orders, group, group->driver, cards);
        choose(&orders->room, group->driver, cards);
        spell(&orders->room, group->driver, *cards);
    }
    if (group->driver && has_moved(group->driver)) {
        for (int i = 0; i < cards->count; i++)
            add_number(&orders->room, i), cards->at[i].entry = finish(&orders->room);
    } else {
        list_cards(orders, group, group->runtime, cards);
    }
}

/* Whether the write replaces the earlier choices, or else has to count inside them. */
static bool chooses_anew(const Record *mask) {
    const Variable *variable = mask->variable;
    if (!variable->is_written || same(variable->before, variable->written)) return false;
    bool has_ended = mask->role == ALIAS && is_a_choice(variable->before, mask);
    return mask->role == DRIVER || has_ended || is_a_choice(variable->written, mask);
}

/* Each mask that has a choice makes it among the cards that those before it have left. */
static void hold(Orders *orders, const Group *group, Cards *cards) {
    leave_by_driver(orders, group, cards);
    bool is_new = group->driver && chooses_anew(group->driver);
    const Record *choosing[MOST_RECORDS];
    int count = 0;
    for (int i = 0; i < group->mask_count; i++) {
        const Record *mask = group->masks[i];
        mask->variable->is_steering = true;
        is_new |= chooses_anew(mask);
        if (has_moved(mask) && is_a_choice(mask->variable->value, mask)) choosing[count++] = mask;
    }
    for (int i = 0; i < count; i++)
        if (choosing[i]->variable->is_written || !is_new) choose(&orders->room, choosing[i], cards);
    for (int i = 0; i < count; i++) {
        if (choosing[i]->role == FOREIGN)
            hide_all(choosing[i]);
        else
            spell(&orders->room, choosing[i], *cards);
    }
    if (!are_as_selected(orders, group->runtime, *cards))
        spell(&orders->room, group->runtime, *cards);
}

static void find_group(Orders *orders, Record *cards, Group *group) {
    *group = (Group){.cards = cards};
    Record *end = orders->records + orders->record_count;
    for (Role role = DRIVER; role <= RUNTIME; role++) {
        for (Record *mask = cards + 1; mask < end && mask->role != CARDS; mask++) {
            if (mask->role != role) continue;
            if (role == DRIVER)
                group->driver = mask;
            else
                group->masks[group->mask_count++] = mask;
            if (role == RUNTIME) group->runtime = mask;
        }
    }
}

static void pin(const Record *pinned) {
    Variable *variable = pinned->variable;
    if (same(variable->value, variable->selected) || same(variable->value, pinned->value)) return;
    bool only_hides = !variable->value.length || count_entries(variable->value, pinned) == 0;
    variable->is_overruled |= !variable->is_steering && !only_hides;
    variable->value = pinned->value;
}

void apply_rule(Orders *orders, Room *shown) {
    FOR_EACH_VARIABLE (each, orders) {
        if (!each->is_written) continue;
        each->is_overruled = !each->written.at && each->selected.at;
        each->value = each->written.at ? each->written : each->selected;
    }
    FOR_EACH_RECORD (record, orders) {
        if (record->role != CARDS) continue;
        Group group;
        find_group(orders, record, &group);
        Card places[MOST_PARTS_OF_A_CARD * count_words(record->words) + 1];
        Cards cards = {places, 0, COUNT(places)};
        if (group.runtime)
            hold(orders, &group, &cards);
        else
            list_cards(orders, &group, NULL, &cards);
        for (int i = 0; i < cards.count; i++)
            ADD(shown, shown->used ? TEXT(", ") : NONE, places[i].name);
    }
    FOR_EACH_RECORD (record, orders)
        if (record->role == PINNED) pin(record);
}
