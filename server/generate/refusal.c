#include "server/generate/refusal.h"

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
