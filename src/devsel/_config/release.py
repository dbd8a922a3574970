"""This release's number. A client and its servers must have the same."""

VERSION = "0.3.0"
