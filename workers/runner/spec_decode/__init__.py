"""The device's side of speculative decoding proposes drafts, and keeps those that were accepted."""
