#include "server/openai/errors.h"

#include "base/json_values.h"

static const char *error_type(int status) {
    if (status == 401) return "AuthenticationError";
    if (status == 403) return "PermissionDeniedError";
    if (status == 404) return "NotFoundError";
    if (status == 429) return "RateLimitError";
    return status < 500 ? "BadRequestError" : "InternalServerError";
}

void openai_write_coded_refusal(const Refusal *refusal, const char *code, Buffer *out) {
    buffer_append(out, STR("{\"error\":{\"message\":"));
    json_write_string(out, str_from(refusal->error.message));
    buffer_printf(out, ",\"type\":\"%s\",\"param\":", error_type(refusal->status));
    Json field = json_of_text(*refusal->field ? refusal->field : NULL);
    json_write(out, &field);
    Json shown_code = code ? json_of_text(code) : json_of_integer(refusal->status);
    buffer_append(out, STR(",\"code\":"));
    json_write(out, &shown_code);
    buffer_append(out, STR("}}"));
}

void openai_write_refusal(const Refusal *refusal, Buffer *out) {
    openai_write_coded_refusal(refusal, NULL, out);
}
