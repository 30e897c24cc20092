"""The step loop: schedule, run, commit."""
