"""What runs in a measuring process.

That process may belong to another environment, one without blazarr, where this package is loaded by path
under another name. So it needs only NumPy and Python 3.10, and its own imports are relative.
"""
