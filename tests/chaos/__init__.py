"""No request is lost, doubled or stuck and nothing leaks, whatever fails: seeded faults on a simulated clock."""
