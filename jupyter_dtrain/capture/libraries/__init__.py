"""Checks a program's `Trainer`, Accelerate and Lightning objects before its job is launched."""
