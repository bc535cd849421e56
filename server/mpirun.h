// mpirun follows its SIGTERM with SIGKILL a second later, to each node's whole process group. That would cut
// off the requests that are still finishing.
#pragma once

// Under Open MPI, it forks, and returns only in a child that has a session of its own. The parent takes
// mpirun's signals and exits as the child does. The child gets SIGHUP when the parent is signalled or killed.
// Call it before any thread starts.
void shield_from_mpirun(void);
