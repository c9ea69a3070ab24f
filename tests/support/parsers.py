"""Each command's real parser; the daemon's is under the empty name."""

import signal

from gpu_health.commands.completion import parser_of
from gpu_health.config.arguments import COMMANDS

# A daemon sets its handlers before it reads its flags, and the tests' process must keep its own.
_handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
PARSERS = {name: parser_of(name or "daemon") for name in ("", *COMMANDS)}
for _number, _handler in _handlers.items():
    signal.signal(_number, _handler)
