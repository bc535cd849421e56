// Who may call what, and which code answers.
#pragma once

#include "server/generate/service.h"

HttpHandler routes_handler(Service *service);
