#include "server/flags/help.h"

#include <stdio.h>

#include "base/numbers.h"
#include "server/flags/words.h"

enum { HELP_WIDTH = 100, NAME_INDENT = 2, TEXT_INDENT = 6, LONGEST_NAME = 64 };

static size_t edit_distance(Str typed, Str name) {
    INVARIANT(name.size <= LONGEST_NAME);
    size_t row[LONGEST_NAME + 1];
    for (size_t j = 0; j <= name.size; j++) row[j] = j;
    for (size_t i = 0; i < typed.size; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= name.size; j++) {
            size_t replaced = diagonal + (typed.data[i] != name.data[j - 1]);
            size_t shifted = MIN(row[j], row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = MIN(replaced, shifted);
        }
    }
    return row[name.size];
}

Str flags_nearest_name(const Command *command, Str typed) {
    Str nearest = {0};
    if (typed.size > LONGEST_NAME) return nearest;
    size_t least = typed.size / 3 + 1;
    for (size_t i = 0; i < command->flag_count; i++) {
        for (const char *names = command->flags[i].names; *names;) {
            Str name = take_word(&names);
            size_t distance = typed.size > 4 && str_starts_with(name, typed) ? 1 : edit_distance(typed, name);
            if (distance >= least) continue;
            least = distance;
            nearest = name;
        }
    }
    return nearest;
}

static const char *joined(Arena *arena, const char *list, const char *separator) {
    Buffer text = {0};
    while (*list) {
        Str word = take_word(&list);
        buffer_printf(&text, "%.*s%s", STR_ARGS(word), *list ? separator : "");
    }
    return buffer_keep(&text, arena).data;
}

static void print_wrapped(int indent, const char *text) {
    while (*text) {
        Str word = take_word(&text);
        size_t column = (size_t)printf("%*s%.*s", indent, "", STR_ARGS(word));
        while (*text && column + 1 + first_word(text).size <= HELP_WIDTH) {
            word = take_word(&text);
            column += (size_t)printf(" %.*s", STR_ARGS(word));
        }
        printf("\n");
    }
}

// What follows the flag's names.
static const char *placeholder(const Flag *flag, Arena *arena) {
    static const char *const by_kind[] = {
        [FLAG_SWITCH] = "",     [FLAG_INTEGER] = " N",    [FLAG_SIZE] = " SIZE",
        [FLAG_BYTES] = " SIZE", [FLAG_SEED] = " N",       [FLAG_NUMBER] = " X",
        [FLAG_TEXT] = " TEXT",  [FLAG_LIST] = " TEXT...", [FLAG_OBJECT] = " JSON"};
    if (flag->use != FLAG_APPLIED) return "";
    if (flag->kind == FLAG_CHOICE) return str_format(arena, " %s", joined(arena, flag->choices, "|"));
    if (flag->kind != FLAG_SWITCH || !flag->preset) return by_kind[flag->kind];
    Str name = first_word(flag->names);
    return str_format(arena, ", --no%.*s", STR_ARGS(str_after(name, 1)));
}

static void print_flag(const Flag *flag, Arena *arena) {
    print_wrapped(NAME_INDENT,
                  str_format(arena, "%s%s", joined(arena, flag->names, ", "), placeholder(flag, arena)));
    const char *text = flag->help;
    if (flag->preset) text = str_format(arena, "%s Default: %s.", text, flag->preset);
    if (flag->neutral) text = str_format(arena, "%s Accepted: %s.", text, joined(arena, flag->neutral, ", "));
    print_wrapped(TEXT_INDENT, text);
}

void flags_print_help(const Command *command, Arena *arena) {
    static const char *const headings[] = {[FLAG_APPLIED] = "",
                                           [FLAG_IGNORED] = "\nAccepted with a note, and without effect:\n\n",
                                           [FLAG_REFUSED] = "\nNot supported, and refused:\n\n"};
    printf("Usage: lockstep %s%s [FLAGS]\n\n%s\n\n", command->name, command->positional ? " MODEL" : "",
           command->summary);
    for (FlagUse use = FLAG_APPLIED; use <= FLAG_REFUSED; use++) {
        const char *heading = headings[use];
        for (size_t i = 0; i < command->flag_count; i++) {
            if (command->flags[i].use != use) continue;
            printf("%s", heading);
            heading = "";
            print_flag(&command->flags[i], arena);
        }
    }
}
