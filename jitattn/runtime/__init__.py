"""What a serving process runs: operators, the compile manager, the loader and their settings."""

from jitattn.core.errors import refuse_windows

refuse_windows()
