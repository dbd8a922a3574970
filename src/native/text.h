/* Strings that are never allocated: views of other strings, and room on the stack for new ones. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* NONE is the value of an unset variable, and is not the same as an empty text. */
typedef struct {
    const char *at;
    size_t length;
} Text;

#define NONE ((Text){NULL, 0})
#define TEXT(literal) ((Text){literal, sizeof(literal) - 1})

static inline Text text_of(const char *string) {
    Text text = {string, 0};
    while (string && string[text.length]) text.length++;
    return text;
}

static inline Text first(Text text, size_t count) {
    return (Text){text.at, count < text.length ? count : text.length};
}

static inline Text after(Text text, size_t count) {
    return count ? (Text){text.at + count, text.length - count} : text;
}

static inline bool starts_with(Text text, Text start) {
    if (text.length < start.length) return false;
    for (size_t i = 0; i < start.length; i++)
        if (text.at[i] != start.at[i]) return false;
    return true;
}

static inline bool starts_with_in_any_case(Text text, Text start) {
    if (text.length < start.length) return false;
    for (size_t i = 0; i < start.length; i++) {
        char one = text.at[i], other = start.at[i], lower = one | 0x20;
        if (one != other && !(lower >= 'a' && lower <= 'z' && lower == (other | 0x20)))
            return false;
    }
    return true;
}

static inline bool same(Text one, Text other) {
    return !one.at == !other.at && one.length == other.length && starts_with(one, other);
}

static inline bool contains(Text text, Text wanted) {
    while (text.length && !starts_with(text, wanted)) text = after(text, 1);
    return text.length;
}

/* Take the next part off `rest`, which is NONE once its last part has been taken. */
static inline Text cut(Text *rest, char separator) {
    Text part = {rest->at, 0};
    while (part.length < rest->length && part.at[part.length] != separator) part.length++;
    *rest = part.length < rest->length ? after(*rest, part.length + 1) : NONE;
    return part;
}

#define FOR_EACH_PART(part, whole, separator) \
    for (Text part##_rest = (whole), part; (part = cut(&part##_rest, separator)).at;)

static inline Text first_part(Text text, char separator) { return cut(&text, separator); }

static inline Text last_part(Text text, char separator) {
    FOR_EACH_PART (part, text, separator) text = part;
    return text;
}

/* The part of `whole` that is the same as `wanted`, or NONE. */
static inline Text find_part(Text whole, char separator, Text wanted) {
    FOR_EACH_PART (part, whole, separator)
        if (same(part, wanted)) return part;
    return NONE;
}

/* What does not fit is dropped, so whoever uses the texts must first look at `has_overflowed`. */
typedef struct {
    char *at;
    size_t size, used, finished;
    bool has_overflowed;
} Room;

static inline void add(Room *room, Text text) {
    if (text.length > room->size - room->used) room->has_overflowed = true;
    for (size_t i = 0; i < text.length && room->used < room->size; i++)
        room->at[room->used++] = text.at[i];
}

/* All that has been added since the last text was finished. It is a C string too. */
static inline Text finish(Room *room) {
    Text text = {room->at + room->finished, room->used - room->finished};
    add(room, (Text){"", 1});
    room->finished = room->used;
    return text;
}

static inline void add_all(Room *room, const Text *texts, size_t count) {
    for (size_t i = 0; i < count; i++) add(room, texts[i]);
}

#define ADD(room, ...) add_all(room, (Text[]){__VA_ARGS__}, COUNT(((Text[]){__VA_ARGS__})))
#define JOINED(room, ...) (ADD(room, __VA_ARGS__), finish(room))
