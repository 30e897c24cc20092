"""A launch is described by a record of 64-bit words, which the host writes and all the threads read.

The header's words are named here. The arguments follow: an integer, a double, or a tensor's address and stride.
"""

ENTRY = 0  # the address of the kernel's code, which takes that of the record
TASKS = 1
SHARES = 2  # a thread claims one of so many equal shares of the tasks that are left
CLAIMED = 3  # the tasks that threads have taken
ENDED = 4
HEADER_WORDS = 5
