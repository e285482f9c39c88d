"""`jitattn tune`: measuring the candidate configs on this host's GPU, and recording the winners.

samples.py    the sizes that stand for a shapes file in each class of shape
processes.py  runs an operator's classes in a child process, and starts another after a fault
measure.py    that process: it checks and times the candidates
stopwatch.py  all that touches the GPU
admission.py  storing faults, and clearing them
verdict.py    which config the timings favour
runner.py     the whole run, from the shapes file to the records
"""
