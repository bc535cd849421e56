#include "server/access.h"

#include <strings.h>

#include "base/numbers.h"

bool access_check_origin(const ServeOptions *options, HttpConnection *connection, const HttpRequest *request,
                         Refusal *refusal) {
    FlagList allowed = options->allowed_origins;
    Str origin = buffer_str(&request->headers[HEADER_ORIGIN]);
    if (!origin.size) return true;
    if (!flag_list_has(allowed, origin) && !flag_list_has(allowed, STR("*")))
        return refuse(refusal, 403, NULL, "The origin %.100s is not among --allowed-origins.", origin.data);
    http_add_header(connection, "Access-Control-Allow-Origin", origin);
    if (options->allow_credentials)
        http_add_header(connection, "Access-Control-Allow-Credentials", STR("true"));
    http_add_header(connection, "Vary", STR("Origin"));
    return true;
}

void access_answer_preflight(HttpConnection *connection, const HttpRequest *request) {
    Str wanted = buffer_str(&request->headers[HEADER_REQUESTED_HEADERS]);
    if (wanted.size) http_add_header(connection, "Access-Control-Allow-Headers", wanted);
    http_add_header(connection, "Access-Control-Allow-Methods", STR("GET, POST"));
    http_add_header(connection, "Access-Control-Max-Age", STR("600"));
    http_reply(connection, 200, STR(""));
}

// Its time depends on the guess's length alone. The key is not empty.
static bool is_key(Str guess, Str key) {
    volatile size_t difference = guess.size ^ key.size;
    for (size_t i = 0; i < guess.size; i++)
        difference |= (unsigned char)(guess.data[i] ^ key.data[i % key.size]);
    return difference == 0;
}

static bool has_key(FlagList keys, const HttpRequest *request) {
    Str scheme = STR("Bearer "), header = buffer_str(&request->headers[HEADER_AUTHORIZATION]);
    bool is_bearer = strncasecmp(header.data, scheme.data, scheme.size) == 0;
    Str bearer = is_bearer ? str_trim(str_after(header, scheme.size)) : STR("");
    Str plain = buffer_str(&request->headers[HEADER_API_KEY]);
    bool found = false;
    for (size_t i = 0; i < keys.count; i++) {
        found |= is_key(bearer, str_from(keys.items[i]));
        found |= is_key(plain, str_from(keys.items[i]));
    }
    return found;
}

bool access_check_key(const ServeOptions *options, HttpConnection *connection, const HttpRequest *request,
                      Refusal *refusal) {
    if (!options->api_keys.items || has_key(options->api_keys, request)) return true;
    http_add_header(connection, "WWW-Authenticate", STR("Bearer"));
    if (!options->api_keys.count)
        return refuse(refusal, 401, NULL, "Unauthorized: the server's api-key is an empty list.");
    return refuse(refusal, 401, NULL,
                  "Unauthorized: send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`.");
}

// Without any scheme, port or final dot.
static Str name_in(Str authority) {
    ptrdiff_t scheme = str_find(authority, STR("://"));
    if (scheme >= 0) authority = str_after(authority, (size_t)scheme + strlen("://"));
    ptrdiff_t port = str_find(authority, STR(":"));
    if (port >= 0) authority.size = (size_t)port;
    authority.size -= str_ends_with(authority, STR("."));
    return authority;
}

static bool name_ends_with(Str name, Str end) {
    return name.size >= end.size && strncasecmp(name.data + name.size - end.size, end.data, end.size) == 0;
}

static bool is_listed(Str name, FlagList list) {
    for (size_t i = 0; i < list.count; i++) {
        Str listed = name_in(str_from(list.items[i]));
        if (str_is(listed, "*") || (name.size == listed.size && name_ends_with(name, listed))) return true;
    }
    return false;
}

// No stranger can register these: addresses, names with no dot, and the domains that are kept for local use.
static bool is_local(Str name) {
    return str_find(name, STR(".")) < 0 || strspn(name.data, "0123456789.") >= name.size ||
           name_ends_with(name, STR(".localhost")) || name_ends_with(name, STR(".localdomain")) ||
           name_ends_with(name, STR(".internal"));
}

bool access_check_host(const ServeOptions *options, const HttpConnection *connection,
                       const HttpRequest *request, Refusal *refusal) {
    if (!http_is_on_loopback(connection) && !options->allowed_hosts.count) return true;
    Str name = name_in(buffer_str(&request->headers[HEADER_HOST]));
    const char *own = options->host;
    return is_local(name) || is_listed(name, options->allowed_hosts) ||
           is_listed(name, (FlagList){&own, 1}) || is_listed(name, options->allowed_origins) ||
           has_key(options->api_keys, request) ||
           refuse(refusal, 403, NULL,
                  "The host %.*s is not among --allowed-hosts. Add it there if it is a proxy's name.",
                  (int)MIN(name.size, 100), name.data);
}
