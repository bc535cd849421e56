#include "server/openai/embeddings.h"

#include <inttypes.h>
#include <math.h>
#include <sodium.h>

#include "server/generate/reading.h"
#include "server/openai/errors.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "base64 carries floats as they lie in memory");

static void require_text(const Fields *body, const char *name, const char *first, const char *second) {
    Str text = field_string(body, name);
    if (!text.size || str_is(text, first) || (second && str_is(text, second))) return;
    field_refuse(body, name, "must be \"%s\"%s%s%s", first, second ? " or \"" : "", second ? second : "",
                 second ? "\"" : "");
}

static Request *read_request(const Service *service, const Fields *body) {
    if (json_get(body->object, "messages"))
        field_refuse(body, "messages", "is not supported; send the text as input");
    require_text(body, "encoding_format", "float", "base64");
    require_text(body, "embed_dtype", "float32", NULL);
    require_text(body, "endianness", "native", "little");
    require_text(body, "padding", "do_not_pad", NULL);
    require_text(body, "truncation_side", "right", "left");
    const Pooling *pooling = &service->pooling;
    bool normalize = field_bool(body, "normalize", pooling->normalize); // the older name
    EmbeddingForm form = {
        .dimensions = field_int(body, "dimensions", 1, pooling->size, pooling->size),
        .normalize = field_bool(body, "use_activation", normalize),
        .base64 = str_is(field_string(body, "encoding_format"), "base64"),
    };
    return body->refusal->status ? NULL : request_read_embedding(service, body, form);
}

static void begin(Response *response) {
    Buffer *opening = &response->opening;
    buffer_printf(opening, "{\"id\":\"embd-%016" PRIx64 "\",\"object\":\"list\",\"created\":%jd,\"model\":",
                  response->request->id, (intmax_t)time(NULL));
    json_write_string(opening, str_from(response->service->options->served_names.items[0]));
    buffer_append(opening, STR(",\"data\":["));
}

// A vector of zeros stays as it is.
static void normalize(float *values, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++) squares += (double)values[i] * values[i];
    double length = fmax(sqrt(squares), 1e-12);
    for (size_t i = 0; i < count; i++) values[i] = (float)(values[i] / length);
}

static void write_base64(const float *values, size_t count, Buffer *out) {
    size_t size = sodium_base64_encoded_len(count * sizeof *values, sodium_base64_VARIANT_ORIGINAL);
    char *text = NEW(char, size);
    sodium_bin2base64(text, size, (const unsigned char *)values, count * sizeof *values,
                      sodium_base64_VARIANT_ORIGINAL);
    buffer_printf(out, "\"%s\"", text);
    free(text);
}

// Nine digits read back as the same float. The exponent makes each a float to JSON's readers, even 0.
static void write_floats(const float *values, size_t count, Buffer *out) {
    for (size_t i = 0; i < count; i++) buffer_printf(out, "%c%.8e", i ? ',' : '[', values[i]);
    buffer_append_char(out, ']');
}

static bool write_choice(Response *response, Choice *choice, Buffer *out, size_t end) {
    (void)end;
    const EmbeddingForm *form = &response->request->embedding;
    buffer_append(out, choice->index == 0 ? buffer_str(&response->opening) : STR(","));
    buffer_printf(out, "{\"object\":\"embedding\",\"index\":%d,\"embedding\":", choice->index);
    if (form->normalize) normalize(choice->embedding.items, choice->embedding.count);
    (form->base64 ? write_base64 : write_floats)(choice->embedding.items, choice->embedding.count, out);
    buffer_append_char(out, '}');
    return true;
}

static void end_response(Response *response, Buffer *out) {
    Usage usage = response_usage(response);
    buffer_printf(out,
                  "],\"usage\":{\"prompt_tokens\":%zu,\"total_tokens\":%zu,"
                  "\"prompt_tokens_details\":{\"cached_tokens\":%zu}}}",
                  usage.prompt, usage.prompt, usage.cached);
}

// It never streams, so it needs no `fail`.
const Protocol embedding_protocol = {.read = read_request,
                                     .write_refusal = openai_write_refusal,
                                     .begin = begin,
                                     .write_choice = write_choice,
                                     .end = end_response};
