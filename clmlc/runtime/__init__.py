"""Runs plans, and knows no ops: in this process (`local`), or in the C runtime (`remote`)."""
