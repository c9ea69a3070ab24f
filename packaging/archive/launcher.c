/* The archive's command: starts the exporter with the Python that is in the archive.
 *
 * This is not a shell script, for two reasons. A shell changes the environment that it passes on (dash drops exported
 * functions such as `module`), and a job's LD_LIBRARY_PATH may break the shell itself. */
#define _GNU_SOURCE
#include <err.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* A shell uses the same exit status. It must never be 1, which tells a scheduler that a GPU is bad. */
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
    arguments[1] = "-IB"; /* Ignore all PYTHON* variables, and write no bytecode. */
    arguments[2] = under(top, "runtime/gpu-health-exporter.py");
    for (int place = 1; place < count; place++)
        arguments[place + 2] = given[place];

    execv(arguments[0], arguments);
    err(CANNOT_RUN, "can't run %s (do not copy this command alone: link to it, or move its whole folder)", arguments[0]);
}
