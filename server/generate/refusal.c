#include "server/generate/refusal.h"

#include "base/json_values.h"

bool refuse(Refusal *refusal, int status, const char *field, const char *format, ...) {
    if (refusal->status) return false;
    refusal->status = status;
    snprintf(refusal->field, sizeof refusal->field, "%s", field ? field : "");
    char message[sizeof refusal->error.message];
    FORMAT_INTO(message, format);
    return error_set(&refusal->error, "%s", message);
}

bool refusal_check_memory(Refusal *refusal, const Holding *holding, int never) {
    if (!holding->denied) return true;
    *refusal = (Refusal){0};
    refusal->status = http_status_of_denial(holding, never, &refusal->error);
    return false;
}

static const char *error_type(int status) {
    if (status == 401) return "AuthenticationError";
    if (status == 403) return "PermissionDeniedError";
    if (status == 404) return "NotFoundError";
    if (status == 429) return "RateLimitError";
    return status < 500 ? "BadRequestError" : "InternalServerError";
}

void refusal_write(const Refusal *refusal, Buffer *out) {
    buffer_append(out, STR("{\"error\":{\"message\":"));
    json_write_string(out, str_from(refusal->error.message));
    buffer_printf(out, ",\"type\":\"%s\",\"param\":", error_type(refusal->status));
    Json field = json_of_text(*refusal->field ? refusal->field : NULL);
    json_write(out, &field);
    buffer_printf(out, ",\"code\":%d}}", refusal->status);
}

void refusal_send(const Refusal *refusal, HttpConnection *connection) {
    if (refusal->status == 429) http_add_header(connection, "Retry-After", STR("1"));
    Buffer body = {0};
    refusal_write(refusal, &body);
    http_reply(connection, refusal->status, buffer_str(&body));
    buffer_free(&body);
}
