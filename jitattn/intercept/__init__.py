"""The cache under every `cute.compile`. The program traces as ever; the traced IR is the key to the rest.

boot/        starts it in a program that knows nothing of jitattn
dsl.py       all that touches the DSL's private names
syntax.py    quicker reading of source, for the DSL's preprocessor
identity.py  the inputs that name an entry, and the options that may be cached
serve.py     one compile: look up, build, count and record
api.py       `jitattn.compile`, and the switch for a whole process
recording.py, prebuild.py, worker.py    building ahead, with none of the program's code
launch.py, report.py                    `jitattn run`
"""
