"""The offline pipeline that builds a task set: import, synth, check, harden and calibrate."""
