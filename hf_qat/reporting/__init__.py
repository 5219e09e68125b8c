"""The record of a finished run, and the tables, cards and report that are made from it."""
