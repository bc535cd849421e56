// Reads a subcommand's flags: the presets, then the file of flags, then the command line.
#include "server/flags/flags.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/log.h"
#include "server/flags/help.h"
#include "server/flags/values.h"
#include "server/flags/words.h"
#include "server/flags/yaml.h"

enum { USAGE_STATUS = 2, MOST_COMPLAINTS = 100 };

// A flag as the user wrote it.
typedef struct {
    const Flag *flag;
    const char *name;
    const char *member; // "a.b" in --flag.a.b, or NULL
    bool negated;
} Mention;

typedef struct {
    const Command *command;
    Arena *arena;
    char *fields;
    char **words, **end;    // those not yet read
    bool *given;            // for each flag, whether the source being read has set it
    ARRAY(Mention) ignored; // each name once
    Error error;            // of the flag being read
    Complaints *complaints;
} Parser;

void complaints_add(Complaints *complaints, const Error *error) {
    for (size_t i = 0; i < complaints->count; i++)
        if (strcmp(complaints->items[i].message, error->message) == 0) return;
    if (complaints->count < MOST_COMPLAINTS) ARRAY_PUSH(complaints, *error);
}

static const Flag *find_flag(const Command *command, const char *name) {
    for (size_t i = 0; i < command->flag_count; i++)
        if (has_word(command->flags[i].names, name)) return &command->flags[i];
    return NULL;
}

static bool look_up(Parser *parser, Str typed, Mention *mention) {
    char *name = str_format(parser->arena, "%.*s", STR_ARGS(typed)), *dot = strchrnul(name, '.');
    for (char *c = name; c < dot; c++)
        if (*c == '_') *c = '-';
    const Flag *flag = find_flag(parser->command, name);
    *mention = (Mention){flag, .name = name};
    if (flag) return true;

    if (*dot) {
        *dot = '\0';
        *mention = (Mention){find_flag(parser->command, name), name, .member = dot + 1};
        if (mention->flag)
            return mention->flag->kind == FLAG_OBJECT || error_set(&parser->error, "%s takes no .key", name);
    } else if (str_starts_with(str_from(name), STR("--no-"))) {
        flag = find_flag(parser->command, str_format(parser->arena, "-%s", name + strlen("--no")));
        *mention = (Mention){flag, name, .negated = true};
        if (flag && flag->kind == FLAG_SWITCH) return true;
    }
    Str nearest = flags_nearest_name(parser->command, str_from(name));
    error_set(&parser->error, "unknown flag %.80s%s%.*s%s", name, nearest.size ? "; did you mean " : "",
              STR_ARGS(nearest), nearest.size ? "?" : "");
    return false;
}

static void note_ignored(Parser *parser, const Mention *mention) {
    for (size_t i = 0; i < parser->ignored.count; i++)
        if (strcmp(parser->ignored.items[i].name, mention->name) == 0) return;
    ARRAY_PUSH(&parser->ignored, *mention);
}

static bool check_neutral(Parser *parser, const Mention *mention, const char *text) {
    const Flag *flag = mention->flag;
    if (flag->kind == FLAG_SWITCH && strcmp(text, "off") == 0) return true;
    if (!flag->neutral)
        return error_set(&parser->error, "%s is not supported. %s", mention->name, flag->help);
    return has_word(flag->neutral, text) ||
           error_set(&parser->error, "%s cannot be '%.80s', only %.*s. %s", mention->name, text,
                     STR_ARGS(first_word(flag->neutral)), flag->help);
}

static bool set_flag(Parser *parser, const Mention *mention, const char *text) {
    const Flag *flag = mention->flag;
    if (flag->use == FLAG_REFUSED) return check_neutral(parser, mention, text);
    if (flag->use == FLAG_IGNORED) {
        note_ignored(parser, mention);
        return true;
    }
    void *field = parser->fields + flag->offset;
    bool *given = &parser->given[flag - parser->command->flags];
    if (flag->kind == FLAG_LIST && !*given) *(FlagList *)field = (FlagList){0};
    *given = true;

    Error cause;
    bool stored = mention->member ? flag_store_member(mention->member, text, parser->arena, field, &cause)
                                  : flag_store(flag, text, parser->arena, field, &cause);
    return stored || error_set(&parser->error, "%s cannot be '%.80s': %s%s%s", mention->name, text,
                               cause.message, flag->remedy ? "; " : "", flag->remedy ? flag->remedy : "");
}

static bool set_switch(Parser *parser, const Mention *mention, bool on) {
    return set_flag(parser, mention, on != mention->negated ? "on" : "off");
}

// A list from one source replaces that of an earlier one.
static void begin_source(Parser *parser) {
    parser->given = ARENA_NEW(parser->arena, bool, parser->command->flag_count);
}

static void read_presets(Parser *parser) {
    begin_source(parser);
    for (size_t i = 0; i < parser->command->flag_count; i++) {
        const Flag *flag = &parser->command->flags[i];
        if (flag->preset) INVARIANT(set_flag(parser, &(Mention){flag, .name = flag->names}, flag->preset));
    }
}

// The command line.

// -1 is a value, and -q is a flag.
static bool next_word_is_value(const Parser *parser) {
    if (parser->words == parser->end) return false;
    const char *word = *parser->words;
    return word[0] != '-' || (word[1] != '-' && !isalpha((unsigned char)word[1]));
}

static bool read_flag(Parser *parser, const char *word) {
    const char *equals = strchr(word, '=');
    Mention mention;
    if (!look_up(parser, (Str){word, strcspn(word, "=")}, &mention)) {
        while (!equals && next_word_is_value(parser)) parser->words++; // which may be its own
        return false;
    }
    if (mention.flag->kind == FLAG_SWITCH) {
        if (equals) return error_set(&parser->error, "%s takes no value", mention.name);
        return set_switch(parser, &mention, true);
    }
    if (equals) return set_flag(parser, &mention, equals + 1);
    if (!next_word_is_value(parser)) return error_set(&parser->error, "%s needs a value", mention.name);
    bool ok = true;
    do {
        const char *value = *parser->words++;
        ok = ok && set_flag(parser, &mention, value);
    } while (mention.flag->kind == FLAG_LIST && next_word_is_value(parser));
    return ok;
}

static void read_command_line(Parser *parser, char **words) {
    begin_source(parser);
    const Flag *positional = parser->command->positional;
    for (parser->words = words; parser->words < parser->end;) {
        const char *word = *parser->words++;
        bool ok;
        if (word[0] == '-') {
            ok = read_flag(parser, word);
        } else if (positional) {
            ok = set_flag(parser, &(Mention){positional, .name = "MODEL"}, word);
            positional = NULL;
        } else {
            ok = error_set(&parser->error, "unexpected argument '%.80s'", word);
        }
        if (!ok) complaints_add(parser->complaints, &parser->error);
    }
}

// The file of flags.

// As it would be typed on the command line.
static const char *text_of(Arena *arena, const Json *value) {
    return (value->type == JSON_STRING ? value->string : json_text(arena, value)).data;
}

static bool read_entry(Parser *parser, const Json *entry) {
    Mention mention;
    if (!look_up(parser, str_from(str_format(parser->arena, "--%s", entry->key.data)), &mention))
        return false;
    const Flag *flag = mention.flag;
    if (flag == parser->command->file)
        return error_set(&parser->error, "it cannot name another file of flags");
    if (entry->type == JSON_NULL) return true;
    parser->given[flag - parser->command->flags] = false; // as in YAML, a later line replaces an earlier one

    const char *text = text_of(parser->arena, entry);
    if (!*text) return error_set(&parser->error, "%s needs a value", mention.name);
    if (flag->kind == FLAG_SWITCH) {
        bool on;
        if (yaml_boolean(text, &on)) return set_switch(parser, &mention, on);
        return error_set(&parser->error, "%s cannot be '%.80s': it is true or false", mention.name, text);
    }
    if (entry->type == JSON_STRING || flag->kind == FLAG_OBJECT || flag->use != FLAG_APPLIED)
        return set_flag(parser, &mention, text);
    if (entry->type != JSON_ARRAY || flag->kind != FLAG_LIST)
        return error_set(&parser->error, "%s takes plain text, not a list or a mapping", mention.name);
    *(FlagList *)(parser->fields + flag->offset) = (FlagList){ARENA_NEW(parser->arena, const char *, 1), 0};
    JSON_FOR_EACH (item, entry) {
        if (item->type != JSON_STRING)
            return error_set(&parser->error, "%s must list plain text", mention.name);
        if (!set_flag(parser, &mention, item->string.data)) return false;
    }
    return true;
}

static void read_file(Parser *parser, const char *path) {
    begin_source(parser);
    const Json *entries = yaml_read_flags(parser->arena, path, &parser->error);
    if (!entries) complaints_add(parser->complaints, &parser->error);
    JSON_FOR_EACH (entry, entries) {
        if (parser->complaints->count == MOST_COMPLAINTS) break;
        if (read_entry(parser, entry)) continue;
        error_prefix(&parser->error, "%s", path);
        complaints_add(parser->complaints, &parser->error);
    }
}

// The command line names the file and also wins over it, so it is read before and after.
static void read_sources(Parser *parser, char **words) {
    const Command *command = parser->command;
    read_presets(parser);
    read_command_line(parser, words);
    const char *path = command->file ? *(const char **)(parser->fields + command->file->offset) : NULL;
    if (!path) return;
    read_file(parser, path);
    read_command_line(parser, words);
}

int flags_complain(const Command *command, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "lockstep %s: ", command->name);
    vfprintf(stderr, format, arguments);
    fprintf(stderr, " (see lockstep %s --help)\n", command->name);
    va_end(arguments);
    return USAGE_STATUS;
}

int complaints_print(const Command *command, Complaints *complaints) {
    size_t count = complaints->count;
    for (size_t i = 0; i + 1 < count; i++)
        fprintf(stderr, "lockstep %s: %s\n", command->name, complaints->items[i].message);
    int status = count ? flags_complain(command, "%s", complaints->items[count - 1].message) : 0;
    free(complaints->items);
    *complaints = (Complaints){0};
    return status;
}

bool flags_read(const Command *command, int argc, char **argv, Arena *arena, void *fields,
                Complaints *complaints) {
    for (int i = 1; i < argc; i++) {
        if (!has_word("--help -h", argv[i]) && !str_starts_with(str_from(argv[i]), STR("--help="))) continue;
        flags_print_help(command, arena);
        return false;
    }
    Parser parser = {
        .command = command, .arena = arena, .fields = fields, .end = argv + argc, .complaints = complaints};
    read_sources(&parser, argv + 1);
    for (size_t i = 0; !complaints->count && i < parser.ignored.count; i++)
        log_info("%s has no effect. %s", parser.ignored.items[i].name, parser.ignored.items[i].flag->help);
    free(parser.ignored.items);
    return true;
}

bool flags_parse(const Command *command, int argc, char **argv, Arena *arena, void *fields, int *status) {
    Complaints complaints = {0};
    bool read = flags_read(command, argc, argv, arena, fields, &complaints);
    *status = complaints_print(command, &complaints);
    return read && !*status;
}
