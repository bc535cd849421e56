#pragma once

// The whole life of a worker process, which the engine starts as `lockstep worker`. Returns its exit status.
int worker_main(void);
