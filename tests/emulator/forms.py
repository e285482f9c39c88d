"""Lists the forms of tcgen05 and the layouts of tensor memory that two sets of kernels ran, side by side.

    python tests/emulator/forms.py OURS THEIRS

Each file has the emulator's log, as drop_waits.py and prove.py print it.
"""

import re
import sys
from pathlib import Path


def table(ours, theirs):
    """A line for each form. Those that only our kernels have come last."""
    own, proven = (set(re.findall("form: (.*)", log)) for log in (ours, theirs))
    groups = {"both": own & proven, "only theirs": proven - own, "ONLY OURS": own - proven}
    return [f"{name:12}{form}" for name, forms in groups.items() for form in sorted(forms)]


if __name__ == "__main__":
    print(*table(*(Path(name).read_text() for name in sys.argv[1:])), sep="\n")
