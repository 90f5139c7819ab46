"""Print as JSON what gpu.py needs from the package that it has just installed, and so cannot import."""

import argparse
import contextlib
import io
import json
import traceback

import sublayers
from sublayers._tools.bench.cases import get_all_cases
from sublayers._tools.bench.wide import get_wide_cases
from sublayers._tools.cli import info

with contextlib.redirect_stdout(io.StringIO()) as printed:
    try:
        info.run(argparse.Namespace())
    except Exception:  # the stages do not depend on this text
        traceback.print_exc(file=printed)
environment = info.get_environment() | {"sublayers": sublayers.__version__}  # a copy has no metadata
cases = {
    key: [(case.op, case.sample.name) for case in get_cases(small=not environment["gpu"])]
    for key, get_cases in (("cases", get_all_cases), ("wide_cases", get_wide_cases))
}
print(json.dumps({"environment": environment, "info": printed.getvalue(), **cases}))
