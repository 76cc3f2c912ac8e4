"""Init's answers to the calls that Landlock does not govern.

Init has the run's ids and no capabilities, so it can do nothing for the run that the kernel would refuse the
run itself. A call is let through only on the strength of its registers, or where the kernel will check it
again. Any other is made by init, on copied arguments and on files that it holds.
"""
