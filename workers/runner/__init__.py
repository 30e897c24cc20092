"""The model runner carries out the scheduler's steps on one rank's device."""
