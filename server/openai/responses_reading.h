// From the body of /v1/responses to a request.
#pragma once

#include "server/generate/request.h"

// NULL if refused. Each of the request's `renamed_tools` has the `name` that the model is shown, the client's
// `own_name`, perhaps a `namespace`, and whether it is `custom`.
Request *responses_read(const Service *service, const Fields *body);
