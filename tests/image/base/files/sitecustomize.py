"""Ends every Python that has this folder on its path, where DALI's old packages would break few."""

import os

os.write(2, b"this Python sees the base image's packages\n")
os._exit(1)
