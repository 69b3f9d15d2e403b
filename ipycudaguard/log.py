"""The package's logger. It shows nothing until the user gives it a handler."""

import logging

log = logging.getLogger("ipycudaguard")
log.addHandler(logging.NullHandler())
# A notebook that turns on the root logger's debug lines has not asked for ours.
log.setLevel(log.level or logging.WARNING)
