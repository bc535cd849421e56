// Who may call: keys, web origins and host names. Each check needs only the request's head.
#pragma once

#include "server/generate/refusal.h"
#include "server/options/serve_options.h"

// Any web page can send requests to localhost, so one that is not listed is refused outright. One that is
// listed gets its headers.
bool access_check_origin(const ServeOptions *options, HttpConnection *connection, const HttpRequest *request,
                         Refusal *refusal);
void access_answer_preflight(HttpConnection *connection, const HttpRequest *request);
// True if the server has no key.
bool access_check_key(const ServeOptions *options, HttpConnection *connection, const HttpRequest *request,
                      Refusal *refusal);
// A page whose own name has been made to resolve to this machine sends no Origin with a GET. Only its Host
// gives it away. A request with a valid key passes, whatever its Host.
bool access_check_host(const ServeOptions *options, const HttpConnection *connection,
                       const HttpRequest *request, Refusal *refusal);
