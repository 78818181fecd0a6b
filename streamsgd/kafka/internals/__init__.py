"""The only code that relies on kafka-python's private names, which is why its version is pinned.

Everything here changes our own clients alone, never the library's classes.
docs/private-names.md lists the names.
"""
