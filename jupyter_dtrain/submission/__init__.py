"""Turns flags and code into a recorded job: validation, planning, rehearsal and export."""
