/* The archive's command: starts the Python that lies beside it.
 *
 * It is no shell script, because a shell edits the environment that it passes on (dash drops exported functions such
 * as `module`), and may itself be broken by a job's LD_LIBRARY_PATH. */
#define _GNU_SOURCE
#include <err.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* As in a shell. Never 1, which tells a scheduler that a GPU is bad. */
enum { CANNOT_RUN = 126 };

static char *under(const char *folder, const char *name)
{
    char *path;
    if (asprintf(&path, "%s/%s", folder, name) < 0)
        err(CANNOT_RUN, "can't start");
    return path;
}

int main(int count, char **given)
{
    char *self = realpath("/proc/self/exe", NULL);
    if (!self)
        err(CANNOT_RUN, "can't find its own folder: /proc/self/exe");
    const char *top = dirname(dirname(self));

    char **arguments = calloc(count + 3, sizeof *arguments);
    if (!arguments)
        err(CANNOT_RUN, "can't start");
    arguments[0] = under(top, "runtime/python3");
    arguments[1] = "-IB"; /* heed no PYTHON* variable, and write no bytecode */
    arguments[2] = under(top, "runtime/gpu-health-exporter.py");
    for (int place = 1; place < count; place++)
        arguments[place + 2] = given[place];

    execv(arguments[0], arguments);
    err(CANNOT_RUN, "can't run %s (link to this command, or move its whole folder)", arguments[0]);
}
