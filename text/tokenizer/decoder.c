// Decodes a stream so that its parts add up to what the `tokenizers` library makes of the whole.
#include "text/tokenizer/decoder.h"

#include <ctype.h>

#include "base/numbers.h"
#include "base/utf8.h"
#include "text/tokenizer/byte_level.h"

// Decoders can be streamed if they come in this order, each at most once.
typedef enum { NOTHING_YET, REPLACED, READ_BYTES, FUSED, STRIPPED } Phase;

typedef struct {
    Phase phase;
    Replacement replacement;
    bool first_drops_marks; // Metaspace
    bool joins_with_spaces; // there is no decoder
    bool byte_level, byte_fallback, strips_space;
} Recipe;

static bool advance(Recipe *recipe, Phase phase, Str type, Error *error) {
    if (phase <= recipe->phase) {
        return error_set(error, "%.*s is not supported at this place in a Sequence", STR_ARGS(type));
    }
    recipe->phase = phase;
    return true;
}

static bool read_strip(Recipe *recipe, const Json *component, Error *error) {
    const Json *start = json_get(component, "start"), *stop = json_get(component, "stop");
    if (recipe->phase != FUSED || !str_is(json_string(json_get(component, "content")), " ") ||
        !json_is(start, JSON_INTEGER) || start->integer > 1 || !json_is(stop, JSON_INTEGER) ||
        stop->integer) {
        return error_set(error, "Strip is supported only after Fuse, for one space at the start");
    }
    recipe->phase = STRIPPED;
    recipe->strips_space = start->integer == 1;
    return true;
}

static bool read_step(void *stage, Str type, const Json *component, Arena *arena, Error *error) {
    Recipe *recipe = stage;
    if (str_is(type, "Replace")) {
        return advance(recipe, REPLACED, type, error) &&
               replacement_read(&recipe->replacement, component, arena, error);
    }
    if (str_is(type, "Metaspace")) {
        Metaspace metaspace;
        if (!metaspace_read(&metaspace, component, arena, error)) return false;
        recipe->replacement = (Replacement){metaspace.mark, STR(" ")};
        recipe->first_drops_marks = metaspace.prepend != PREPEND_NEVER;
        return advance(recipe, REPLACED, type, error);
    }
    if (str_is(type, "ByteLevel")) {
        recipe->byte_level = true;
        return advance(recipe, READ_BYTES, type, error) && advance(recipe, FUSED, type, error);
    }
    if (str_is(type, "ByteFallback")) {
        recipe->byte_fallback = true;
        return advance(recipe, READ_BYTES, type, error);
    }
    if (str_is(type, "Fuse")) return recipe->phase == FUSED || advance(recipe, FUSED, type, error);
    if (str_is(type, "Strip")) return read_strip(recipe, component, error);
    return component_refuse(type, "ByteFallback, ByteLevel, Fuse, Metaspace, Replace, Strip", error);
}

static bool names_byte(Str text) {
    return text.size == 6 && str_starts_with(text, STR("<0x")) && isxdigit((unsigned char)text.data[3]) &&
           isxdigit((unsigned char)text.data[4]) && text.data[5] == '>';
}

static Piece spell(const Recipe *recipe, Replacement replacement, Str text, Buffer scratch[2], Arena *arena) {
    Buffer *replaced = &scratch[0], *bytes = &scratch[1];
    buffer_truncate(replaced, 0);
    buffer_truncate(bytes, 0);
    if (replacement.from.size) {
        replacement_apply(replacement, text, replaced);
        text = buffer_str(replaced);
    }
    bool is_fallback_byte = recipe->byte_fallback && names_byte(text);
    if (recipe->joins_with_spaces) buffer_append_char(bytes, ' ');
    if (recipe->byte_level) {
        byte_level_read(text, bytes);
    } else if (is_fallback_byte) {
        buffer_append_char(bytes, (char)strtol(text.data + 3, NULL, 16));
    } else {
        buffer_append(bytes, text);
    }
    return (Piece){.bytes = str_copy(arena, buffer_str(bytes)), .is_fallback_byte = is_fallback_byte};
}

static Piece make_piece(const Recipe *recipe, Str text, bool special, Buffer scratch[2], Arena *arena) {
    Piece piece = spell(recipe, recipe->replacement, text, scratch, arena);
    piece.special = special;
    piece.opening = piece.bytes;
    if (recipe->first_drops_marks) {
        piece.opening =
            spell(recipe, (Replacement){recipe->replacement.from, STR("")}, text, scratch, arena).bytes;
    }
    return piece;
}

bool decoder_load(Decoder *decoder, const Json *component, const Vocabulary *vocabulary,
                  const AddedTokens *added, Arena *arena, Error *error) {
    Recipe recipe = {.joins_with_spaces = !component, .strips_space = !component};
    if (!components_read(component, "decoders", read_step, &recipe, arena, error)) return false;
    if (recipe.first_drops_marks && recipe.strips_space) {
        return error_set(error, "Strip is not supported after Metaspace");
    }
    decoder->strips_space = recipe.strips_space;
    decoder->byte_fallback = recipe.byte_fallback;
    decoder->count = MAX(vocabulary->size, added->next_id);
    decoder->pieces = ARENA_NEW(arena, Piece, (size_t)decoder->count);
    Buffer scratch[2] = {0};
    for (int32_t id = 0; id < vocabulary->size; id++) {
        Str text = vocabulary->texts[id];
        if (text.data) decoder->pieces[id] = make_piece(&recipe, text, false, scratch, arena);
    }
    for (size_t i = 0; i < added->tokens.count; i++) {
        const AddedToken *token = &added->tokens.items[i];
        decoder->pieces[token->id] = make_piece(&recipe, token->text, token->special, scratch, arena);
    }
    buffer_free(&scratch[0]);
    buffer_free(&scratch[1]);
    return true;
}

const Piece *decoder_piece(const Decoder *decoder, int32_t id) {
    return id >= 0 && id < decoder->count && decoder->pieces[id].bytes.data ? &decoder->pieces[id] : NULL;
}

static void emit(const Decoder *decoder, Detokenizer *stream, Str bytes, Buffer *out) {
    if (!bytes.size) return;
    bool strips = !stream->started && decoder->strips_space && bytes.data[0] == ' ';
    stream->started = true;
    utf8_append_repaired(out, str_after(bytes, strips));
}

// The size without a last character that more bytes could complete.
static size_t finished_size(Str bytes) {
    for (size_t back = 1; back <= MIN(bytes.size, 3); back++) {
        int32_t code_point;
        utf8_decode(str_after(bytes, bytes.size - back), &code_point);
        if (code_point == UTF8_INCOMPLETE) return bytes.size - back;
    }
    return bytes.size;
}

void decoder_flush(const Decoder *decoder, Detokenizer *stream, Buffer *out) {
    Str pending = buffer_str(&stream->pending);
    if (decoder->byte_fallback && !utf8_is_valid(pending)) {
        for (size_t i = 0; i < pending.size; i++) emit(decoder, stream, STR("\xef\xbf\xbd"), out);
    } else {
        emit(decoder, stream, pending, out);
    }
    buffer_truncate(&stream->pending, 0);
}

void decoder_push(const Decoder *decoder, Detokenizer *stream, int32_t id, Buffer *out) {
    const Piece *piece = decoder_piece(decoder, id);
    if (!piece || (piece->special && stream->skip_special)) return;
    Str bytes = stream->started ? piece->bytes : piece->opening;
    stream->started |= !decoder->strips_space; // else it takes a character, not just a token

    if (piece->is_fallback_byte) {
        // One bad byte turns its whole run into U+FFFD, so nothing is certain until the run ends.
        buffer_append(&stream->pending, bytes);
    } else if (decoder->byte_fallback) {
        decoder_flush(decoder, stream, out);
        emit(decoder, stream, bytes, out);
    } else {
        buffer_append(&stream->pending, bytes);
        Str pending = buffer_str(&stream->pending);
        size_t finished = finished_size(pending);
        emit(decoder, stream, str_slice(pending, 0, finished), out);
        buffer_consume(&stream->pending, finished);
    }
}
