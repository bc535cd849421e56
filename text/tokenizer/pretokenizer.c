// Every pre-tokenizer is a chain of three kinds of step. Each step hands its pieces straight to the
// next, so no list of words is ever built.
#include "text/tokenizer/pretokenizer.h"

#include "base/numbers.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/component.h"

#define GPT2_WORDS "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
// Digits follows Rust's Unicode 17, a version ahead of the patterns.
#define DIGIT "[\\p{N}\\x{11de0}-\\x{11de9}\\x{16ff4}-\\x{16ff6}]"

// What becomes of a match.
typedef enum { ISOLATED, REMOVED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS } Behavior;
static const char *const behavior_names[] = {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext",
                                             "Contiguous"};

typedef struct PretokenizerStep {
    enum { STEP_SPLIT, STEP_MARK_SPACES, STEP_SPELL_BYTES } kind;
    Pattern *pattern;
    Behavior behavior;
    bool inverted; // the text between matches counts as the matches
    Metaspace metaspace;
} Step;

static bool add_split(Pretokenizer *pretokenizer, Pattern *pattern, Behavior behavior, bool inverted) {
    Step step = {.kind = STEP_SPLIT, .pattern = pattern, .behavior = behavior, .inverted = inverted};
    ARRAY_PUSH(&pretokenizer->steps, step);
    return pattern != NULL;
}

static bool read_split(Pretokenizer *pretokenizer, const Json *component, Error *error) {
    Str name = json_string(json_get(component, "behavior"));
    size_t behavior = 0;
    while (behavior < COUNT_OF(behavior_names) && !str_is(name, behavior_names[behavior])) behavior++;
    if (behavior == COUNT_OF(behavior_names)) {
        return component_refuse(name, "Isolated, Removed, MergedWithPrevious, MergedWithNext, Contiguous",
                                error);
    }
    const Json *source = json_get(component, "pattern"), *literal = json_get(source, "String");
    Pattern *pattern = literal ? pattern_literal(json_string(literal), error)
                               : pattern_compile(json_string(json_get(source, "Regex")), error);
    return add_split(pretokenizer, pattern, (Behavior)behavior, component_flag(component, "invert", false));
}

static bool read_byte_level(Pretokenizer *pretokenizer, const Json *component, Error *error) {
    if (component_flag(component, "add_prefix_space", true)) {
        Step step = {.kind = STEP_MARK_SPACES, .metaspace = {STR(" "), PREPEND_ALWAYS}};
        ARRAY_PUSH(&pretokenizer->steps, step);
    }
    if (component_flag(component, "use_regex", true) &&
        !add_split(pretokenizer, pattern_compile(STR(GPT2_WORDS), error), ISOLATED, false)) {
        return false;
    }
    ARRAY_PUSH(&pretokenizer->steps, (Step){.kind = STEP_SPELL_BYTES});
    return true;
}

static bool read_metaspace(Pretokenizer *pretokenizer, const Json *component, Arena *arena, Error *error) {
    Step step = {.kind = STEP_MARK_SPACES};
    if (!metaspace_read(&step.metaspace, component, arena, error)) return false;
    ARRAY_PUSH(&pretokenizer->steps, step);
    return !component_flag(component, "split", true) ||
           add_split(pretokenizer, pattern_literal(step.metaspace.mark, error), MERGED_WITH_NEXT, false);
}

static bool read_steps(void *stage, Str type, const Json *component, Arena *arena, Error *error) {
    if (str_is(type, "Split")) return read_split(stage, component, error);
    if (str_is(type, "ByteLevel")) return read_byte_level(stage, component, error);
    if (str_is(type, "Metaspace")) return read_metaspace(stage, component, arena, error);
    if (str_is(type, "Digits")) {
        Str digits = component_flag(component, "individual_digits", false) ? STR(DIGIT) : STR(DIGIT "+");
        return add_split(stage, pattern_compile(digits, error), ISOLATED, false);
    }
    if (str_is(type, "Whitespace")) {
        Str words = STR("[" WORD_CHARACTERS "]+|[^\\s" WORD_CHARACTERS "]+");
        return add_split(stage, pattern_compile(words, error), REMOVED, true);
    }
    if (str_is(type, "WhitespaceSplit")) {
        return add_split(stage, pattern_compile(STR("\\s+"), error), REMOVED, false);
    }
    return component_refuse(type, "ByteLevel, Digits, Metaspace, Split, Whitespace, WhitespaceSplit", error);
}

static bool check_growth(const Pretokenizer *pretokenizer, Error *error) {
    int counts[STEP_SPELL_BYTES + 1] = {0};
    for (size_t i = 0; i < pretokenizer->steps.count; i++) counts[pretokenizer->steps.items[i].kind]++;
    return (counts[STEP_MARK_SPACES] <= 2 && counts[STEP_SPELL_BYTES] <= 1) ||
           error_set(error, "a repeated ByteLevel or Metaspace is not supported");
}

bool pretokenizer_load(Pretokenizer *pretokenizer, const Json *component, Arena *arena, Error *error) {
    return components_read(component, "pretokenizers", read_steps, pretokenizer, arena, error) &&
           check_growth(pretokenizer, error);
}

void pretokenizer_free(Pretokenizer *pretokenizer) {
    for (size_t i = 0; i < pretokenizer->steps.count; i++)
        pcre2_code_free(pretokenizer->steps.items[i].pattern);
    deallocate(pretokenizer->steps.items);
}

typedef struct {
    const Pretokenizer *pretokenizer;
    Matcher *matcher;
    WordSink sink;
    Buffer *rewritten; // one for each step
} Chain;

static void run_from(const Chain *chain, size_t index, Str text, bool at_start);

static bool joins_previous(Behavior behavior, bool previous_is_match, bool is_match) {
    if (behavior == MERGED_WITH_PREVIOUS) return is_match && !previous_is_match;
    if (behavior == MERGED_WITH_NEXT) return previous_is_match && !is_match;
    return behavior == CONTIGUOUS && is_match == previous_is_match;
}

// Walks the matches and the gaps between them. The piece from `begin` to `at` may still grow.
static void split(const Chain *chain, size_t index, Str text, bool at_start) {
    const Step *step = &chain->pretokenizer->steps.items[index];
    TextRange match = {0};
    size_t begin = 0;
    bool previous_is_match = false;
    for (size_t at = 0; at < text.size;) {
        if (at == match.end && !matcher_find(chain->matcher, step->pattern, text, at, &match)) {
            match = (TextRange){text.size, text.size};
        }
        bool is_match = (at == match.begin) != step->inverted;
        if (!joins_previous(step->behavior, previous_is_match, is_match)) {
            run_from(chain, index + 1, str_slice(text, begin, at), at_start && !begin);
            begin = at;
        }
        at = at == match.begin ? match.end : match.begin;
        if (is_match && step->behavior == REMOVED) begin = at;
        previous_is_match = is_match;
    }
    run_from(chain, index + 1, str_after(text, begin), at_start && !begin);
}

static void mark_spaces(Metaspace metaspace, Str text, bool at_start, Buffer *out) {
    bool wanted = metaspace.prepend == PREPEND_ALWAYS || (metaspace.prepend == PREPEND_FIRST && at_start);
    if (wanted && text.data[0] != ' ' && !str_starts_with(text, metaspace.mark)) {
        buffer_append(out, metaspace.mark);
    }
    replacement_apply((Replacement){STR(" "), metaspace.mark}, text, out);
}

static void run_from(const Chain *chain, size_t index, Str text, bool at_start) {
    if (!text.size) return;
    if (index == chain->pretokenizer->steps.count) {
        chain->sink.take(chain->sink.context, text);
        return;
    }
    const Step *step = &chain->pretokenizer->steps.items[index];
    if (step->kind == STEP_SPLIT) {
        split(chain, index, text, at_start);
        return;
    }
    Buffer *rewritten = &chain->rewritten[index];
    buffer_truncate(rewritten, 0);
    if (step->kind == STEP_MARK_SPACES) {
        mark_spaces(step->metaspace, text, at_start, rewritten);
    } else {
        byte_level_spell(text, rewritten);
    }
    run_from(chain, index + 1, buffer_str(rewritten), at_start);
}

void pretokenizer_split(const Pretokenizer *pretokenizer, Matcher *matcher, Str text, bool at_start,
                        WordSink sink) {
    Chain chain = {pretokenizer, matcher, sink, NEW(Buffer, pretokenizer->steps.count)};
    run_from(&chain, 0, text, at_start);
    for (size_t i = 0; i < pretokenizer->steps.count; i++) buffer_free(&chain.rewritten[i]);
    deallocate(chain.rewritten);
}
