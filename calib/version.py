"""The release, in a module of its own so that none has to import the root of the package."""

__version__ = "0.2.0"
