"""The planner finds the deployments that serve a workload within limits. It needs no GPU, no torch and no Ray.

`search` is the way in. It takes the `designs` that preflight accepts, orders them by an `estimate` from the workload's
`demand`, sizes the caches of the promising ones as `candidates`, and gives each of those a simulated `trial`.
"""
