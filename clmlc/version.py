"""The version of clmlc."""

VERSION = "0.1.0"
