// NFC, Prepend and Replace.
#include "text/tokenizer/normalizer.h"

#include "text/tokenizer/unicode.h"

static bool read_step(void *stage, Str type, const Json *component, Arena *arena, Error *error) {
    Normalizer *normalizer = stage;
    NormalizerStep step = {0};
    if (str_is(type, "NFC")) {
        step.kind = NORMALIZE_NFC;
    } else if (str_is(type, "Prepend")) {
        step.kind = NORMALIZE_PREPEND;
        step.prefix = str_copy(arena, json_string(json_get(component, "prepend")));
        if (step.prefix.size > LONGEST_INSERTION) {
            return error_set(error, "Prepend may add at most %d bytes", LONGEST_INSERTION);
        }
    } else if (str_is(type, "Replace")) {
        step.kind = NORMALIZE_REPLACE;
        if (!replacement_read(&step.replacement, component, arena, error)) return false;
        bool lengthens = step.replacement.to.size > step.replacement.from.size;
        if (lengthens && normalizer->lengthens)
            return error_set(error, "only one Replace may lengthen the text");
        normalizer->lengthens |= lengthens;
    } else {
        return component_refuse(type, "NFC, Prepend, Replace", error);
    }
    normalizer->steps[normalizer->count++] = step;
    return true;
}

bool normalizer_load(Normalizer *normalizer, const Json *component, Arena *arena, Error *error) {
    return components_read(component, "normalizers", read_step, normalizer, arena, error);
}

Str normalizer_apply(const Normalizer *normalizer, Str text, Buffer *storage) {
    for (size_t i = 0; i < normalizer->count && text.size; i++) {
        const NormalizerStep *step = &normalizer->steps[i];
        Buffer out = {0};
        switch (step->kind) {
        case NORMALIZE_NFC:
            unicode_compose(text, &out);
            break;
        case NORMALIZE_PREPEND:
            buffer_append(&out, step->prefix);
            buffer_append(&out, text);
            break;
        case NORMALIZE_REPLACE:
            replacement_apply(step->replacement, text, &out);
            break;
        }
        buffer_free(storage);
        *storage = out;
        text = buffer_str(storage);
    }
    return text;
}
